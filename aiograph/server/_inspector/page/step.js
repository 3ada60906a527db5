// One step: the conversation, its questions, its tasks, what changed, what comes next, and the state.

import { composer, conversations, isMessage, messageView, transcript } from "./chat.js";
import { html, when } from "./dom.js";
import { finder } from "./find.js";
import { titleOf } from "./history.js";
import { question } from "./questions.js";
import { failures, timeline } from "./tasks.js";
import { entry, inPortions, pathText, tree } from "./values.js";

const section = (title, note, ...content) =>
  html("section", { "aria-label": title }, html("h3", {}, title, html("small", {}, note)), content);

const portion = (shown, count) =>
  count > shown.length ? `${shown.length} of ${count.toLocaleString("en")}: failed, then slowest` : "";

function change(found) {
  const name = pathText(found.path) || null;
  const view = (value, path) =>
    isMessage(value)
      ? html("div", {}, html("span", { class: "key" }, name), messageView(value, path))
      : entry(name, value, path, 1);
  const side = (which) =>
    which in found && html("div", { class: which }, view(found[which], `${which}/${name}`));
  return html("div", { class: "tree" }, side("before"), side("after"));
}

const join = ({ node, arrived, waiting_for }) =>
  html(
    "p",
    { class: "join" },
    html("b", {}, node),
    " waits for ",
    html("b", {}, waiting_for.join(", ")),
    arrived.length > 0 && html("small", {}, ` · has ${arrived.join(", ")}`),
  );

function whatIsNext(step, enter) {
  const later = [...new Set(step.next.map((task) => task.node))].join(", ");
  const unfinished = step.next.filter((task) => task.status !== "done");
  return [
    step.is_newest
      ? timeline(step.next, enter)
      : [later && html("p", {}, html("b", {}, later)), unfinished.map((task) => failures(task, task.key))],
    step.joins.map(join),
    step.deferred.map((node) =>
      html("p", { class: "join" }, html("b", {}, node), " waits for all other work"),
    ),
  ];
}

function chat(step, thread, { say, streamed }) {
  const found = conversations(step.values);
  const isLive = step.is_newest && !step.checkpoint_ns;
  if (!found.length && !(isLive && thread.run)) return null;
  streamed.drop(new Set(found.flatMap(([, messages]) => messages.map((message) => message.id))));
  const each = ([name, messages]) => [found.length > 1 && html("h4", {}, name), transcript(name, messages)];
  const log = html("div", { class: "transcript" }, found.map(each), isLive && streamed.element);
  const [key] = found.find(([name]) => thread.growing_keys.includes(name)) ?? [];
  const asks = isLive && key && composer(thread.thread_id, say && ((text) => say(key, text)));
  return section("Conversation", "", html("div", { class: "scroller" }, log), asks);
}

function aboutThread({ metadata, events }) {
  const event = ({ name, sent_at }) =>
    html(
      "p",
      {},
      "Event ",
      html("b", {}, name),
      html("small", {}, ` · sent ${when(sent_at)}, not yet taken`),
    );
  const hasMetadata = Object.keys(metadata).length > 0;
  return [
    events.length > 0 && section("Events", "", events.map(event)),
    hasMetadata && section("Metadata", "of the thread", tree(metadata, "metadata")),
  ];
}

/** `actions` has `enter` and `streamed`, and whatever of `Actions.at` is possible now. */
export function stepView(step, thread, actions) {
  const button = (label, key, onclick) =>
    onclick &&
    html("button", { onclick, "aria-keyshortcuts": key }, label, html("kbd", { "aria-hidden": "true" }, key));
  const questions = (step.is_newest ? step.next : []).flatMap((task) =>
    task.interrupts.map((asked) => question(asked, task.is_stale, actions)),
  );
  const hasNext = step.next.length + step.joins.length + step.deferred.length > 0;
  const results = Object.fromEntries(step.tasks.map((task) => [task.key, task.result]));
  return [
    html("h2", {}, `Step ${step.step}`, html("span", {}, titleOf(step))),
    html("p", { class: "hint" }, `${when(step.created_at)} · ${step.checkpoint_id}`),
    html(
      "div",
      { class: "actions" },
      step.next.length > 0 &&
        !questions.length &&
        button(step.is_newest ? "Continue" : "Fork from here", "f", actions.run),
      button("Edit state", "e", actions.edit),
      button("Send input", "i", actions.send),
      button("Context", "c", actions.context),
    ),
    finder({ state: step.values, tasks: results }),
    chat(step, thread, actions),
    questions.length > 0 && section("Question", "", questions),
    step.tasks.length > 0 &&
      section("Tasks", portion(step.tasks, step.tasks_count), timeline(step.tasks, actions.enter)),
    section("Changes", step.changes.length ? "" : "none", inPortions(step.changes, change)),
    hasNext &&
      section(
        "Next",
        step.is_newest ? portion(step.next, step.next_count) : "",
        whatIsNext(step, actions.enter),
      ),
    section("State", "", tree(step.values, "state")),
    aboutThread(thread),
  ];
}
