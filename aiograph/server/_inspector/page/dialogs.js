// The forms that start a run, edit the state and ask for the token.

import { html } from "./dom.js";
import { isNested, parse } from "./values.js";

const field = (label, control) => {
  control.ariaLabel = label;
  return html("label", {}, html("span", {}, label), control);
};

const jsonArea = (text, rows, autofocus = false) => html("textarea", { rows, autofocus, spellcheck: "false" }, text);

function jsonOf(area) {
  try {
    return area.value.trim() ? parse(area.value) : null;
  } catch (error) {
    throw new Error(`${area.ariaLabel} is not JSON: ${error.message}`);
  }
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
  const hint = wasRefused ? "The server refused that token." : "This server needs its token, or your API key.";
  const content = [html("p", {}, hint), field("Token", token)];
  return new Promise((resolve) => open("Sign in", "Sign in", content, () => resolve(token.value), { required: true }));
}

/** `submit` gets the graph's name, the input and the context. */
export function askInput(title, graphs, last, submit) {
  const options = graphs.map(({ name }) => html("option", { value: name, selected: name === last.graph }, name));
  const hint = html("p", { class: "hint" });
  const explain = () => {
    const keys = graphs[graph.selectedIndex].keys.filter((key) => key !== "__root__");
    hint.textContent = keys.length ? `Keys: ${keys.join(", ")}` : "";
  };
  const graph = html("select", { oninput: explain }, options);
  const input = jsonArea(JSON.stringify(last.input ?? {}, null, 2), 8, true);
  const context = jsonArea(last.context ? JSON.stringify(last.context) : "", 2);
  explain();
  const content = [field("Graph", graph), field("Input", input), hint, field("Context", context)];
  open(title, "Run", content, () => submit(graph.value, jsonOf(input) ?? {}, jsonOf(context)));
}

/** `submit` gets the update and the node to act as. */
export function askEdit(step, submit) {
  const values = jsonArea("{}", 8, true);
  const replace = html("input", { type: "checkbox" });
  const asNode = html("input", { placeholder: "None: what is due stays due" });
  const keys = isNested(step.values) && !Array.isArray(step.values) ? Object.keys(step.values) : [];
  const take = (key) => {
    values.value = JSON.stringify({ [key]: step.values[key] }, null, 2);
    replace.checked = true;
    values.focus();
  };
  const chips = keys.map((key) => html("button", { type: "button", class: "link", onclick: () => take(key) }, key));
  const content = [
    !step.is_newest && html("p", { class: "hint" }, "This starts a branch. The later steps are kept."),
    field("Update", values),
    keys.length > 0 && html("p", { class: "hint" }, "Start from the value of ", chips),
    html("label", { class: "check" }, replace, "Replace the values, without their reducers"),
    field("As node", asNode),
  ];
  open(`Edit the state at step ${step.step}`, "Save", content, () => {
    let update = jsonOf(values);
    for (const key of replace.checked && isNested(update) ? Object.keys(update) : []) {
      update = { ...update, [key]: { __overwrite__: update[key] } };
    }
    return submit(update, asNode.value.trim() || null);
  });
}
