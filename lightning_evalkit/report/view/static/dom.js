// Building elements. Children become text nodes, never markup, so users' names stay text.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "circle", "rect", "text"]);
const EVENTS = ["onclick", "oninput", "onchange", "onkeydown", "onpointermove", "onpointerleave"];
const PROPERTIES = ["value", "checked"];

export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  for (const [name, value] of Object.entries(attributes)) {
    if (EVENTS.includes(name) || PROPERTIES.includes(name)) node[name] = value;
    else if (value !== undefined && value !== null) node.setAttribute(name, value);
  }
  return node;
}

// Gives `parent` the children `wanted` but reuses its nodes, so that focus, scrolling and drags survive.
export function morph(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old.nodeType !== Node.TEXT_NODE) morphElement(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
  present.slice(wanted.length).forEach((node) => node.remove());
}

function morphElement(old, node) {
  const { value, checked } = node;
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of EVENTS) old[name] = node[name];
  morph(old, [...node.childNodes]);
  // A new epoch must not wipe out what the user is typing.
  const isBeingTyped = old.matches("input[type='text']:focus");
  if (old.matches("input, select") && old.value !== value && !isBeingTyped) old.value = value;
  if (old.matches("input")) old.checked = checked;
}
