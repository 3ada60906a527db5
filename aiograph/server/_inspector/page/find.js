// Searching a step's values, folded or not.

import { html, show } from "./dom.js";
import { kept } from "./memory.js";
import { inPortions, isNested, pathText } from "./values.js";

const MOST = 1000;
const AROUND = 40;

function* matches(value, pattern, path) {
  if (isNested(value)) {
    for (const [key, item] of Object.entries(value)) {
      const at = [...path, Array.isArray(value) ? Number(key) : key];
      if (!Array.isArray(value) && pattern.test(key)) yield { path: at, text: key };
      yield* matches(item, pattern, at);
    }
    return;
  }
  const text = typeof value === "string" ? value : JSON.stringify(value);
  if (pattern.test(text)) yield { path, text };
}

function result({ path, text }, pattern) {
  const { index, 0: found } = pattern.exec(text);
  const part = (from, to) => text.slice(Math.max(from, 0), to).toWellFormed();
  const end = index + found.length;
  const excerpt = [part(index - AROUND, index), html("mark", {}, found), part(end, end + AROUND)];
  return html("div", { class: "entry" }, html("span", { class: "key" }, pathText(path)), excerpt);
}

/** A search box with its results. What is typed in it holds from step to step. */
export function finder(values) {
  const label = "Find in this step";
  const field = kept("find", () =>
    html("input", { id: "find", type: "search", placeholder: `${label} (?)`, "aria-label": label }),
  );
  const results = html("div", { class: "tree", role: "status" });
  field.oninput = () => {
    const pattern = new RegExp(field.value.replace(/[^\w\s]/g, "\\$&"), "i");
    const found = field.value ? matches(values, pattern, []).take(MOST).toArray() : [];
    const none = field.value && !found.length && html("p", { class: "hint" }, "Nothing matches.");
    show(
      results,
      none,
      inPortions(found, (each) => result(each, pattern)),
    );
  };
  field.oninput();
  return html("div", { class: "finder" }, html("div", { class: "filters" }, field), results);
}
