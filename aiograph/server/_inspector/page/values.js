// JSON values as text. What is folded or cut off is not built until it is asked for.

import { counted, html } from "./dom.js";

const ITEMS = 100;
const CHARACTERS = 1000;
const INLINE = 70;

/** Like JSON.parse, but a number that JavaScript would round keeps its digits. */
export function parse(text) {
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) =>
    Math.abs(value) > Number.MAX_SAFE_INTEGER && typeof value === "number" ? JSON.rawJSON(source) : value,
  );
}

export const isNested = (value) => value !== null && typeof value === "object" && !JSON.isRawJSON?.(value);

const more = (label, make) =>
  html("button", { class: "link", onclick: (event) => event.target.replaceWith(...make()) }, label);

/** `items` as elements, a hundred at a time. */
export function inPortions(items, make, start = 0) {
  const left = items.length - start - ITEMS;
  const rest = left > 0 ? [more(`${left} more`, () => inPortions(items, make, start + ITEMS))] : [];
  return [...items.slice(start, start + ITEMS).map(make), ...rest];
}

function leaf(value) {
  if (typeof value !== "string") return html("span", { class: "literal" }, JSON.stringify(value));
  const rest = value.slice(CHARACTERS);
  const button = rest && more(`${counted(rest.length, "more character")}`, () => [rest]);
  return html("span", { class: "string" }, value.slice(0, CHARACTERS), button);
}

const members = (value, depth) => inPortions(Object.entries(value), ([key, item]) => entry(key, item, depth));

/** One value under its name, with `depth` levels unfolded. */
export function entry(name, value, depth = 0) {
  const key = name === null ? null : html("span", { class: "key" }, name);
  if (!isNested(value)) return html("div", { class: "entry" }, key, leaf(value));
  const items = Object.values(value);
  if (items.length < 8 && !items.some(isNested) && JSON.stringify(value).length < INLINE) {
    return html("div", { class: "entry" }, key, html("span", {}, JSON.stringify(value)));
  }
  const size = counted(items.length, Array.isArray(value) ? "item" : "key");
  const inside = html("div", { class: "members" });
  const unfold = () => inside.firstChild || inside.append(...members(value, depth - 1));
  const open = depth > 0 && items.length <= 12;
  if (open) unfold();
  const summary = html("summary", {}, key, html("small", {}, size));
  return html("details", { class: "entry", open, ontoggle: unfold }, summary, inside);
}

export function tree(value, depth = 1) {
  const keyed = isNested(value) && !Array.isArray(value) && Object.keys(value).length > 0;
  return html("div", { class: "tree" }, keyed ? members(value, depth) : entry(null, value, depth + 1));
}
