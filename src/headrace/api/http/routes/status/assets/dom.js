// Builds and updates elements. A string only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Writing the same text again would clear a selection, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Adds or removes children until `parent` has `count`, without moving the ones that remain.
export function resize(parent, count, create) {
  while (parent.children.length > count) parent.lastElementChild.remove();
  while (parent.children.length < count) parent.append(create());
  return [...parent.children];
}

// Fills a <dl> from an object, leaving out the null values.
export function showFacts(list, facts) {
  const known = Object.entries(facts).filter(([, value]) => value != null);
  resize(list, known.length, () => element("div", "", element("dt"), element("dd"))).forEach((fact, index) => {
    setText(fact.firstChild, known[index][0]);
    setText(fact.lastChild, String(known[index][1]));
  });
}
