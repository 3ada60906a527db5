// JSON values as text. What is folded or cut off is not built until it is asked for.

import { clipped, counted, html } from "./dom.js";
import { folds } from "./memory.js";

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

export const more = (label, make) =>
  html("button", { class: "link", onclick: (event) => event.target.replaceWith(...make()) }, label);

/** `items` as elements, a hundred at a time. */
export function inPortions(items, make, start = 0) {
  const left = items.length - start - ITEMS;
  const rest = left > 0 ? [more(`${left} more`, () => inPortions(items, make, start + ITEMS))] : [];
  return [...items.slice(start, start + ITEMS).map(make), ...rest];
}

/** Text of any length. Browsers wrap one long run very slowly, so the rest comes in blocks. */
export function long(text) {
  if (text.length <= CHARACTERS) return text;
  const blocks = () => text.match(/[^]{1,1000}(?:\S{0,40}\s)?/gu);
  const [first] = text.match(/^[^]{1,1000}/u);
  const whole = html("span", {}, first);
  const unfold = () => {
    whole.replaceChildren(...blocks().map((block) => html("span", { class: "block" }, block)));
    return [];
  };
  return [whole, text !== first && more(counted(text.length - first.length, "more character"), unfold)];
}

const leaf = (value) =>
  typeof value === "string"
    ? html("span", { class: "string" }, long(value))
    : html("span", { class: "literal" }, JSON.stringify(value));

/** How a value begins, in about `room` characters. It reads no more of the value than it shows. */
function preview(value, room = INLINE) {
  if (typeof value === "string") return JSON.stringify(clipped(value, Math.max(room, 0)));
  if (!isNested(value)) return JSON.stringify(value);
  if (typeof value.content === "string" && (value.type || value.role))
    return `${value.role ?? value.type}: ${preview(value.content, room)}`;
  const isList = Array.isArray(value);
  let text = "";
  for (const key in value) {
    if (text.length >= room) {
      text += "…";
      break;
    }
    text += `${text && ", "}${isList ? "" : `${clipped(key, INLINE)}: `}`;
    text += preview(value[key], room - text.length);
  }
  return isList ? `[${text}]` : `{${text}}`;
}

/** A part that can be folded. It stays as the reader left it, also on other steps. */
export function fold(path, isOpen, attributes, summary, makeInside) {
  const inside = html("div", { class: "members" });
  const fill = () => inside.firstChild || inside.append(...html("div", {}, makeInside()).childNodes);
  const open = folds.get(path) ?? isOpen;
  if (open) fill();
  const onclick = () => {
    folds.set(path, !details.open);
    fill();
  };
  const details = html("details", { ...attributes, open }, html("summary", { onclick }, summary), inside);
  return details;
}

const members = (value, path, depth) =>
  inPortions(Object.entries(value), ([key, item]) => entry(key, item, `${path}/${key}`, depth));

/** One value under its name, with `depth` levels unfolded. `path` names its place on the page. */
export function entry(name, value, path, depth = 0) {
  const key = name === null ? null : html("span", { class: "key" }, long(name));
  if (!isNested(value)) return html("div", { class: "entry" }, key, leaf(value));
  const items = Object.values(value);
  if (items.length < 8 && !items.some(isNested) && JSON.stringify(value).length < INLINE) {
    return html("div", { class: "entry" }, key, html("span", {}, JSON.stringify(value)));
  }
  const size = counted(items.length, Array.isArray(value) ? "item" : "key");
  const summary = [key, html("small", {}, size), html("span", { class: "preview" }, preview(value))];
  const isOpen = depth > 0 && items.length <= 12;
  return fold(path, isOpen, { class: "entry" }, summary, () => members(value, path, depth - 1));
}

export function tree(value, path, depth = 1) {
  const keyed = isNested(value) && !Array.isArray(value) && Object.keys(value).length > 0;
  const content = keyed ? members(value, path, depth) : entry(null, value, path, depth + 1);
  return html("div", { class: "tree" }, content);
}

/** Text as it is, and any other value as a tree. */
export const prose = (value, path) =>
  typeof value === "string" ? html("p", { class: "prose" }, long(value)) : tree(value, path);

export const pathText = (path) =>
  path
    .map((part) => (typeof part === "number" ? `[${part}]` : `.${part}`))
    .join("")
    .replace(/^\./, "");
