// One step: its questions, its tasks on a time axis, what changed, what comes next, and the state.

import { badge, counted, duration, html, moment, when } from "./dom.js";
import { titleOf } from "./history.js";
import { entry, inPortions, tree } from "./values.js";

const OPEN_TASKS = 4;

const section = (title, note, ...content) =>
  html("section", { "aria-label": title }, html("h3", {}, title, html("small", {}, note)), content);

function timeline(tasks, actions) {
  const isTimed = (task) => task.started_at && task.status !== "interrupted";
  const timed = tasks.filter(isTimed);
  const start = Math.min(...timed.map((task) => moment(task.started_at)));
  const span = Math.max(...timed.map((task) => moment(task.started_at) + task.seconds - start), 1e-6);
  const share = (seconds) => `${(100 * seconds) / span}%`;

  function row(task) {
    const retries = task.errors.length - (task.status === "failed");
    const place = isTimed(task) && {
      left: share(moment(task.started_at) - start),
      width: share(task.seconds),
    };
    const summary = html(
      "summary",
      {},
      html("b", { title: task.key }, task.key.replace(/^__start__.*/, "start")),
      html(
        "span",
        { class: place ? "track" : null },
        place && html("i", { class: task.status, style: place }),
      ),
      html("small", {}, place ? duration(task.seconds) : badge(task.status)),
    );
    return html(
      "details",
      { class: "task", open: tasks.length <= OPEN_TASKS || task.errors.length > 0 },
      summary,
      retries > 0 && html("p", { class: "hint" }, `Retried ${counted(retries, "time")}`),
      task.errors.map((error, at) => html("p", { class: "error" }, `Attempt ${at + 1}: ${error}`)),
      task.result !== null && tree(task.result, 0),
      task.subgraph && html("button", { onclick: () => actions.enter(task.subgraph) }, "Open subgraph"),
    );
  }

  const axis = html("div", { class: "axis" }, html("span", {}, "0"), html("span", {}, duration(span)));
  return [timed.length > 0 && axis, tasks.map(row)];
}

const portion = (shown, count) =>
  count > shown.length ? `${shown.length} of ${count.toLocaleString("en")}: failed, then slowest` : "";

function change(found) {
  const parts = found.path.map((part) => (typeof part === "number" ? `[${part}]` : `.${part}`));
  const name = parts.join("").replace(/^\./, "") || null;
  const side = (which) => which in found && html("div", { class: which }, entry(name, found[which], 1));
  return html("div", { class: "tree" }, side("before"), side("after"));
}

function question(asked, answer) {
  const field = html("input", { "aria-label": "Answer", placeholder: "Text or JSON", required: true });
  const submit = (event) => {
    event.preventDefault();
    answer(asked.id, field.value);
  };
  return html(
    "form",
    { class: "question", onsubmit: submit },
    typeof asked.value === "string" ? html("p", {}, asked.value) : tree(asked.value),
    asked.response_schema && html("div", { class: "tree" }, entry("schema", asked.response_schema)),
    answer && html("div", { class: "filters" }, field, html("button", { class: "primary" }, "Answer")),
  );
}

const join = ({ node, arrived, waiting_for }) =>
  html(
    "p",
    { class: "join" },
    html("b", {}, node),
    " waits for ",
    html("b", {}, waiting_for.join(", ")),
    html("small", {}, ` · has ${arrived.join(", ")}`),
  );

/** `actions` has `enter`, and as far as they are possible now, `answer`, `edit`, `run` and `send`. */
export function stepView(step, actions) {
  const button = (label, key, onclick) =>
    onclick &&
    html("button", { onclick, "aria-keyshortcuts": key }, label, html("kbd", { "aria-hidden": "true" }, key));
  const questions = step.next.flatMap((task) => task.interrupts);
  const next = step.is_newest ? step.next : [];
  const later = step.is_newest ? [] : [...new Set(step.next.map((task) => task.node))];
  const waits = [
    next.length > 0 && timeline(next, actions),
    later.length > 0 && html("p", {}, html("b", {}, later.join(", "))),
    step.next
      .flatMap((task) => (step.is_newest || task.status === "done" ? [] : task.errors))
      .map((error) => html("p", { class: "error" }, error)),
    step.joins.map(join),
    step.deferred.map((node) =>
      html("p", { class: "join" }, html("b", {}, node), " waits for all other work"),
    ),
  ]
    .flat()
    .filter(Boolean);
  return [
    html("h2", {}, `Step ${step.step}`, html("span", {}, titleOf(step))),
    html("p", { class: "hint" }, `${when(step.created_at)} · ${step.checkpoint_id}`),
    html(
      "div",
      { class: "actions" },
      step.next.length > 0 &&
        !(step.is_newest && questions.length) &&
        button(step.is_newest ? "Continue" : "Fork from here", "f", actions.run),
      button("Edit state", "e", actions.edit),
      button("Send input", "i", actions.send),
    ),
    step.is_newest &&
      questions.length > 0 &&
      section(
        "Question",
        "",
        questions.map((asked) => question(asked, actions.answer)),
      ),
    step.tasks.length > 0 &&
      section("Tasks", portion(step.tasks, step.tasks_count), timeline(step.tasks, actions)),
    section("Changes", step.changes.length ? "" : "none", inPortions(step.changes, change)),
    waits.length > 0 && section("Next", step.is_newest ? portion(step.next, step.next_count) : "", waits),
    section("State", "", tree(step.values)),
  ];
}
