// Builds elements. A string only ever becomes a text node, so no id or answer can become markup.

/** `h("p.note.wide", {title: "x", onclick}, "text", child)`. Null and false are left out. */
export function h(kind, attributes = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (isGiven(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(isGiven));
  return element;
}

const isGiven = (value) => value !== null && value !== undefined && value !== false;

/** Replaces an element's children. Focus passes to the new child with the same `data-key`. */
export function fill(parent, ...children) {
  const focused = document.activeElement;
  const key = parent.contains(focused) ? focused.dataset.key : undefined;
  parent.replaceChildren(...children.flat(Infinity).filter(isGiven));
  if (key === undefined) return;
  const heir = [...parent.querySelectorAll("[data-key]")].find((e) => e.dataset.key === key);
  heir?.focus({ preventScroll: true });
}

export function card(title, ...children) {
  return h("section.card", { "aria-label": title }, h("h2", {}, title), children);
}

export const note = (...text) => h("p.note", {}, text);
export const stack = (...children) => h(".stack", {}, children);
export const columns = (...children) => h(".columns", {}, children);
export const tiles = (...children) => h(".tiles", {}, children);

export function button(label, onclick, kind = "") {
  return h(`button${kind}`, { type: "button", onclick }, label);
}

/** The first cell of each row names it. A wide table scrolls by itself, not the page. */
export function table(headings, rows) {
  const names = headings?.map((text) => h("th", { scope: "col" }, text));
  const head = headings && h("thead", {}, h("tr", {}, names));
  return h(".scroll", {}, h("table", {}, head, h("tbody", {}, rows.map(tableRow))));
}

export function tableRow([first, ...rest]) {
  const cells = rest.map((cell) => h("td", {}, cell));
  return h("tr", {}, h("th", { scope: "row" }, first), cells);
}

/** [label, value] pairs, less those with no value. */
export function factTable(facts) {
  const known = facts.filter(([, value]) => value);
  return table(null, known);
}

let groups = 0;

/** Radio buttons in a row. `options` are [value, label] pairs. */
export function choices(title, options, onChange) {
  const name = `choices-${groups++}`;
  const inputs = options.map(([value]) =>
    h("input", { type: "radio", name, onchange: () => onChange(value) }),
  );
  const labels = options.map(([, label], n) => h("label", {}, inputs[n], h("span", {}, label)));
  const set = (value) => inputs.forEach((input, n) => (input.checked = options[n][0] === value));
  set(options[0][0]);
  return { element: h(".choices", { role: "radiogroup", "aria-label": title }, labels), set };
}

/** A drop-down list, with the same `options`. */
export function menu(title, options, chosen, onChange) {
  const onchange = ({ target }) => onChange(options[target.selectedIndex][0]);
  const items = options.map(([value, label]) => h("option", { selected: value === chosen }, label));
  return h("select", { "aria-label": title, onchange }, items);
}
