// Making elements. A string only ever becomes a text node, and the page's policy forbids parsing any as HTML.

const LONGEST = 10_000;

/** Browsers take minutes to wrap a megabyte. What must show whole goes through `long`. */
export const clipped = (text, most = LONGEST) =>
  typeof text === "string" && text.length > most ? `${text.slice(0, most).toWellFormed()}…` : text;

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (name === "title") node.title = clipped(value, 1000);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  return show(node, children);
}

/** Replace what is in `node`. Arrays are flattened, and `false`, `null` and "" are left out. */
export function show(node, ...children) {
  node.replaceChildren(
    ...children
      .flat(Infinity)
      .filter((child) => child || child === 0)
      .map((child) => clipped(child)),
  );
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

export const badge = (status) => html("span", { class: `badge ${status}` }, status);

export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** Seconds since the epoch, with the microseconds that a Date drops. */
export const moment = (text) =>
  Date.parse(text.replace(/\.\d+/, "")) / 1000 + Number(text.match(/\.\d+/) ?? 0);

export function duration(seconds) {
  if (seconds < 0.01) return `${(seconds * 1000).toFixed(1)} ms`;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

export const when = (text) => new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
