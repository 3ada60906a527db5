// The forms that start a run, edit the state and ask for the token.

import { html, show } from "./dom.js";
import { field, fillWith, form, jsonArea, jsonOf } from "./forms.js";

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
      show(problem, error.message);
    }
    confirm.disabled = false;
  };
  const onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) sheet.requestSubmit();
  };
  const cancel = !required && html("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const buttons = html("div", { class: "actions" }, confirm, cancel, html("kbd", {}, "Ctrl+Enter"));
  const sheet = html(
    "form",
    { onsubmit, onkeydown },
    html("h2", {}, title),
    content,
    html("footer", {}, problem, buttons),
  );
  const onclose = () => (required && !isDone ? dialog.showModal() : dialog.remove());
  const dialog = html("dialog", { "aria-label": title, onclose }, sheet);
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

/** `last` has what was last sent to each graph, by its name. `submit` gets a name, an input and a context. */
export function askInput(title, graphs, last, submit) {
  const place = html("div");
  let input, context;
  const draw = () => {
    const { name, input: inputs, whole, context: contexts } = graphs[graph.selectedIndex];
    const before = last.get(name) ?? {};
    [input, context] = [
      form("Input", inputs, before.input, whole),
      form("Context", contexts, before.context),
    ];
    show(place, input.element, context.element);
  };
  const latest = [...last.keys()].at(-1);
  const options = graphs.map(({ name }) => html("option", { value: name, selected: name === latest }, name));
  const graph = html("select", { oninput: draw }, options);
  draw();
  place.querySelector("textarea, select").autofocus = true;
  const content = [graphs.length > 1 && field("Graph", graph), place];
  open(title, "Run", content, () => submit(graph.value, input.read() ?? {}, context.read()));
}

export function askContext(graph, before, submit) {
  const context = form("Context", graph.context, before);
  const hint =
    "For the runs that this page starts on this thread. If it is empty, they get that of its last run.";
  const content = [html("p", { class: "hint" }, hint), context.element];
  open("Context", "Keep", content, () => submit(context.read()));
}

/** `submit` gets the update, whether it replaces the values, and the node to act as. */
export function askEdit(step, submit) {
  const values = jsonArea(8, { autofocus: true });
  fillWith(values, step.has_keys ? {} : step.values);
  const replace = html("input", { type: "checkbox", checked: !step.has_keys });
  const asNode = html("input", { placeholder: "None: what is due stays due" });
  const keys = step.has_keys ? Object.keys(step.values) : [];
  const take = (key) => {
    fillWith(values, { [key]: step.values[key] });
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
  open(`Edit the state at step ${step.step}`, "Save", content, () =>
    submit(jsonOf(values), replace.checked, asNode.value.trim() || null),
  );
}
