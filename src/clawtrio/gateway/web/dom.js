// Builds and updates elements. A string is only ever a text node or the value of an attribute.

const HANDLERS = ["onclick", "onchange"];

/** `h("a.link.small", {href, onclick}, ...children)`. Attributes and children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}

/** Make `parent` hold what `children` describe, keeping the nodes it has, and so their focus and selection. */
export function morph(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const keyOf = (node, index) => `${node.nodeName} ${node.dataset?.key ?? index}`;
  const old = new Map([...parent.childNodes].map((node, index) => [keyOf(node, index), node]));
  const nodes = wanted.map((node, index) => {
    const kept = old.get(keyOf(node, index));
    old.delete(keyOf(node, index));
    return kept ? update(kept, node) : node;
  });
  old.forEach((node) => node.remove());
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function update(node, model) {
  if (node instanceof Text) {
    if (node.data !== model.data) node.data = model.data;
    return node;
  }
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) === value) continue;
    if (name === "style")
      node.style.cssText = value; // The policy forbids the attribute, but not the property.
    else node.setAttribute(name, value);
  }
  for (const name of HANDLERS) node[name] = model[name];
  morph(node, [...model.childNodes]);
  return node;
}
