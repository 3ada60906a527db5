// Questions, pauses and awaited events: those that are open, and those that were answered.

import { html, when } from "./dom.js";
import { kept } from "./memory.js";
import { entry, prose } from "./values.js";

const hint = (...text) => html("p", { class: "hint" }, text);

function subject({ kind, value }, path) {
  if (kind === "pause") return html("p", {}, "A pause");
  return kind === "event" ? html("p", {}, "The event ", html("b", {}, value)) : prose(value, path);
}

/** `actions` has `answer` and `run`, if they are possible now. */
export function question(asked, isStale, actions) {
  const { id, kind, deadline } = asked;
  const field = kept(`answer/${id}`, () =>
    html("input", { "aria-label": "Answer", placeholder: "Text or JSON", required: true }),
  );
  const onsubmit = async (event) => {
    event.preventDefault();
    if (await actions.answer(id, kind === "pause" ? "null" : field.value, asked.response_schema))
      field.value = "";
  };
  const verb = { pause: "End it now", event: "Send" }[kind] ?? "Answer";
  const again =
    actions.run && html("button", { type: "button", class: "link", onclick: actions.run }, "Ask again");
  return html(
    "form",
    { class: "question", onsubmit },
    subject(asked, `question/${id}`),
    deadline && hint(`${kind === "pause" ? "Until" : "It expires"} ${when(deadline)}`),
    isStale &&
      !["pause", "event"].includes(kind) &&
      hint("The state was edited after this was asked.", again),
    asked.response_schema && html("div", { class: "tree" }, entry("schema", asked.response_schema, "schema")),
    actions.answer &&
      html(
        "div",
        { class: "filters" },
        kind !== "pause" && field,
        html("button", { class: "primary" }, verb),
      ),
  );
}

export function answered({ question: asked, answer, expired }, path) {
  const ending = expired ? hint(`Its time was up ${when(asked.deadline)}`) : prose(answer, `${path}/answer`);
  return html(
    "div",
    { class: "answered" },
    asked ? subject(asked, path) : hint("It received"),
    html("div", { class: "result" }, ending),
  );
}
