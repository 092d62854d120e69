// Builds elements. Strings become text nodes, and never markup.

export const tag = (name, attributes, ...children) => filled(document.createElement(name), attributes, children);

export const shape = (name, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

// An attribute or child that is null or false is left out.
function filled(element, attributes, children) {
  const isGiven = (value) => value != null && value !== false;
  for (const [name, value] of Object.entries(attributes)) if (isGiven(value)) element.setAttribute(name, value);
  element.append(...children.filter((child) => isGiven(child) && child !== ""));
  return element;
}
