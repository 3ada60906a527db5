// The forms that start a run, edit the state and ask for the token.

import { html } from "./dom.js";
import { isNested, parse } from "./values.js";

const field = (label, control) => {
  control.ariaLabel = label;
  return html("label", {}, html("span", {}, label), control);
};

const jsonArea = (text, rows, autofocus = false) =>
  html("textarea", { rows, autofocus, spellcheck: "false" }, text);

/** The graph would drop a key that is not among `keys`, and say so only in the server's log. */
function jsonOf(area, keys = null) {
  let value;
  try {
    value = area.value.trim() ? parse(area.value) : null;
  } catch (error) {
    throw new Error(`${area.ariaLabel} is not JSON: ${error.message}`);
  }
  const unknown = keys && isNested(value) && Object.keys(value).find((key) => !keys.includes(key));
  if (unknown) throw new Error(`The graph has no key "${unknown}". Its keys are: ${keys.join(", ")}.`);
  return value;
}

/** It stays open, with what was typed, until `submit` succeeds. */
function open(title, verb, content, submit, { required = false } = {}) {
  const problem = html("p", { class: "error", role: "alert" });
  const confirm = html("button", { class: "primary" }, verb);
  let isDone = false;
  const onsubmit = async (event) => {
    event.preventDefault();
    if (confirm.disabled) return;
    confirm.disabled = true;
    try {
      await submit();
      isDone = true;
      dialog.close();
    } catch (error) {
      problem.textContent = error.message;
    }
    confirm.disabled = false;
  };
  const onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
  const cancel = !required && html("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const buttons = html("div", { class: "actions" }, confirm, cancel, html("kbd", {}, "Ctrl+Enter"));
  const form = html("form", { onsubmit, onkeydown }, html("h2", {}, title), content, problem, buttons);
  const onclose = () => (required && !isDone ? dialog.showModal() : dialog.remove());
  const dialog = html("dialog", { "aria-label": title, onclose }, form);
  document.body.append(dialog);
  dialog.showModal();
}

export function askToken(wasRefused) {
  const token = html("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  const hint = wasRefused
    ? "The server refused that token."
    : "This server needs its token, or your API key.";
  const content = [html("p", {}, hint), field("Token", token)];
  return new Promise((resolve) =>
    open("Sign in", "Sign in", content, () => resolve(token.value), { required: true }),
  );
}

/** `submit` gets the graph's name, the input and the context. */
export function askInput(title, graphs, last, submit) {
  const options = graphs.map(({ name }) =>
    html("option", { value: name, selected: name === last.graph }, name),
  );
  const hint = html("p", { class: "hint" });
  const keys = () => graphs[graph.selectedIndex].input_keys;
  const explain = () => {
    hint.textContent = keys() ? `Keys: ${keys().join(", ")}` : "";
  };
  const graph = html("select", { oninput: explain }, options);
  const input = jsonArea(JSON.stringify(last.input ?? {}, null, 2), 8, true);
  const context = jsonArea(last.context ? JSON.stringify(last.context) : "", 2);
  explain();
  const content = [field("Graph", graph), field("Input", input), hint, field("Context", context)];
  open(title, "Run", content, () => submit(graph.value, jsonOf(input, keys()) ?? {}, jsonOf(context)));
}

/** `submit` gets the update and the node to act as. */
export function askEdit(step, allowed, submit) {
  const values = jsonArea(JSON.stringify(step.has_keys ? {} : step.values, null, 2), 8, true);
  const replace = html("input", { type: "checkbox", checked: !step.has_keys });
  const asNode = html("input", { placeholder: "None: what is due stays due" });
  const keys = step.has_keys ? Object.keys(step.values) : [];
  const take = (key) => {
    values.value = JSON.stringify({ [key]: step.values[key] }, null, 2);
    replace.checked = true;
    values.focus();
  };
  const chips = keys.map((key) =>
    html("button", { type: "button", class: "link", onclick: () => take(key) }, key),
  );
  const content = [
    !step.is_newest && html("p", { class: "hint" }, "This starts a branch. The later steps are kept."),
    field("Update", values),
    keys.length > 0 && html("p", { class: "hint" }, "Start from the value of ", chips),
    html("label", { class: "check" }, replace, "Replace the values, without their reducers"),
    field("As node", asNode),
  ];
  open(`Edit the state at step ${step.step}`, "Save", content, () => {
    let update = jsonOf(values, allowed);
    if (replace.checked && update !== null) {
      const pairs = Object.entries(update).map(([key, value]) => [key, { __overwrite__: value }]);
      update = step.has_keys ? Object.fromEntries(pairs) : { __overwrite__: update };
    }
    return submit(update, asNode.value.trim() || null);
  });
}
