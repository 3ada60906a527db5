// A form with a field for each key of a schema. The server describes the fields, and checks the values.

import { html } from "./dom.js";
import { parse } from "./values.js";

const WRAPPED = 20_000; // Browsers take very long to wrap more.

export function field(label, control, note = "") {
  control.ariaLabel = label;
  return html("label", {}, html("span", {}, label, " ", html("small", {}, note)), control);
}

export function fillWith(area, value) {
  const text = JSON.stringify(value, null, 2);
  area.wrap = text.length > WRAPPED ? "off" : "soft";
  area.value = text;
}

export const jsonArea = (rows, attributes = {}) =>
  html("textarea", { rows, spellcheck: "false", ...attributes });

/** `undefined` if it is empty. */
export function jsonOf(area) {
  try {
    return area.value.trim() ? parse(area.value) : undefined;
  } catch (error) {
    throw new Error(`${area.ariaLabel} is not JSON: ${error.message}`);
  }
}

export const asMessages = (text) => [{ role: "user", content: text }];

/** Each gives a control and a function that reads it. A field that is left empty is left out. */
const KINDS = {
  text({ template }, value) {
    const control = jsonArea(1, { placeholder: template, spellcheck: null });
    control.value = value ?? "";
    return [control, () => control.value || undefined];
  },
  message() {
    const control = jsonArea(2, { placeholder: "A message, or a JSON list of messages", spellcheck: null });
    const read = () => (/^\s*\[\s*[{[]/.test(control.value) ? jsonOf(control) : asMessages(control.value));
    return [control, () => (control.value ? read() : undefined)];
  },
  choice({ choices }, value) {
    const option = (choice) => html("option", { selected: choice === value }, String(choice));
    const control = html("select", {}, html("option"), choices.map(option));
    return [control, () => choices[control.selectedIndex - 1]];
  },
  json({ template }, value) {
    const control = jsonArea(1, { placeholder: template === null ? "JSON" : JSON.stringify(template) });
    if (value !== undefined) fillWith(control, value);
    const onclick = () => {
      fillWith(control, template);
      control.focus();
    };
    const isWorthIt = JSON.stringify(template).length > 4;
    const use = isWorthIt && html("button", { type: "button", class: "link", onclick }, "Use template");
    return [control, () => jsonOf(control), use];
  },
};

/** Without `fields`, the value is one piece of JSON, which `whole` may describe.
 * `read` gives `undefined` if nothing was filled in. */
export function form(title, fields, values, whole) {
  if (!fields) {
    const [control, read, extra] = KINDS.json(whole ?? { template: null }, values ?? undefined);
    return { element: [field(title, control, whole ? `${whole.type}, as JSON` : "JSON"), extra], read };
  }
  const parts = fields.map((each) => [each, ...KINDS[each.kind](each, values?.[each.name])]);
  const row = ([{ name, type, kind, required }, control, , extra]) => [
    field(name, control, `${kind === "message" ? "messages" : type}${required ? ", required" : ""}`),
    extra,
  ];
  const read = () => {
    const given = parts.map(([{ name }, , get]) => [name, get()]).filter(([, value]) => value !== undefined);
    return given.length ? Object.fromEntries(given) : undefined;
  };
  return { element: html("fieldset", {}, html("legend", {}, title), parts.map(row)), read };
}
