// Changes only what differs, so that the reader's selection, focus and open jobs outlive a refresh.

export function patch(parent, children) {
  const keyed = new Map([...parent.children].map((child) => [keyOf(child), child]));
  const wanted = new Set(children.map(keyOf));
  for (const [key, child] of keyed) if (key && !wanted.has(key)) child.remove();
  children.forEach((fresh, at) => {
    const here = parent.childNodes[at] ?? null;
    const old = keyOf(fresh) ? keyed.get(keyOf(fresh)) : here;
    const isSame = old?.nodeName === fresh.nodeName && keyOf(old) === keyOf(fresh);
    if (isSame) update(old, fresh);
    const node = isSame ? old : fresh;
    if (node !== here) parent.insertBefore(node, here);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

const keyOf = (node) => node.dataset?.key;

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...fresh.childNodes]);
}
