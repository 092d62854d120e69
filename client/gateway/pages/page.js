// What both pages build with. Strings become text nodes, and never markup.

export function tag(name, attributes, ...children) {
  return filled(document.createElement(name), attributes, children);
}

export function shape(name, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter((child) => child != null));
  return element;
}

// A heading that ends in "#" is of a column of numbers.
export function table(headings, rows) {
  const row = (name, cells) =>
    tag("tr", {}, ...cells.map((cell, at) => tag(name, headings[at].endsWith("#") ? { class: "number" } : {}, cell)));
  const head = row("th", headings.map((heading) => heading.replace(/#$/, "")));
  return tag("table", {}, tag("thead", {}, head), tag("tbody", {}, ...rows.map((cells) => row("td", cells))));
}

// Without any key that was typed into the address, which `fetch` would refuse.
export function address(path) {
  return new URL(path, location.origin + location.pathname);
}

export async function load(path) {
  const reply = await fetch(address(path), { signal: AbortSignal.timeout(20_000) });
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  return reply.json();
}
