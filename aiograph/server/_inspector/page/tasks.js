// A step's tasks on a time axis: what each waited for, wrote, asked, called and raised.

import { badge, counted, duration, html, moment } from "./dom.js";
import { answered } from "./questions.js";
import { fold, long, tree } from "./values.js";

const OPEN_TASKS = 4;

const hint = (...text) => html("p", { class: "hint" }, text);

export function failures(task, path) {
  const last = task.errors.length - 1;
  const culprit = task.router_failed ? "router" : task.handler === "failed" && "error handler";
  const place = (at) => (at === last && culprit ? `The ${culprit} failed` : `Attempt ${at + 1}`);
  const trace = () => html("pre", {}, task.traceback);
  return [
    task.errors.map((error, at) => html("p", { class: "error" }, `${place(at)}: `, long(error))),
    task.traceback && fold(`${path}/traceback`, task.status === "failed", {}, "Traceback", trace),
  ];
}

function delays({ early, waited_for: cause, limit_wait: seconds }) {
  return [
    early && hint("It began before its step."),
    cause &&
      hint(
        "It waited for ",
        html("b", {}, cause.task),
        cause.keys.length > 0 && ` to write ${cause.keys.join(", ")}`,
      ),
    seconds > 0 && hint(`It waited ${duration(seconds)} for its limit.`),
  ];
}

function subgraphs({ subgraphs: all }, enter) {
  const label = (at) => (all.length > 1 ? `Open subgraph ${at + 1}` : "Open subgraph");
  const buttons = all.map((ns, at) => html("button", { onclick: () => enter(ns) }, label(at)));
  return all.length > 0 && html("div", { class: "actions" }, buttons);
}

/** `enter` opens the subgraph with a namespace. */
export function timeline(tasks, enter) {
  const isTimed = (task) => task.started_at && task.status !== "interrupted";
  const timed = tasks.filter(isTimed);
  const start = Math.min(...timed.map((task) => moment(task.started_at)));
  const span = Math.max(...timed.map((task) => moment(task.started_at) + task.seconds - start), 1e-6);
  const share = (seconds) => `${(100 * seconds) / span}%`;

  function row(task) {
    const path = `task/${task.key}`;
    const retries = task.errors.length - (task.status === "failed") - (task.handler !== null);
    const place = isTimed(task) && {
      left: share(moment(task.started_at) - start),
      width: share(task.seconds),
    };
    const queued = place && task.limit_wait > 0 && { ...place, width: share(task.limit_wait) };
    const bars = [
      place && html("i", { class: task.status, style: place }),
      queued && html("i", { class: "waiting", style: queued }),
    ];
    const summary = [
      html("b", { title: task.key }, task.key.replace(/^__start__.*/, "start")),
      html("span", { class: place ? "track" : null }, bars),
      html("small", {}, place ? duration(task.seconds) : badge(task.status)),
    ];
    return fold(
      path,
      tasks.length <= OPEN_TASKS || task.errors.length > 0,
      { class: "task" },
      summary,
      () => [
        delays(task),
        retries > 0 && hint(`Retried ${counted(retries, "time")}`),
        failures(task, path),
        task.handler === "ran" && hint("Its error handler took over."),
        task.answered.map((each, at) => answered(each, `${path}/answer/${at}`)),
        task.result !== null && tree(task.result, path, 0),
        subgraphs(task, enter),
      ],
    );
  }

  const axis = html("div", { class: "axis" }, html("span", {}, "0"), html("span", {}, duration(span)));
  return [timed.length > 0 && axis, tasks.map(row)];
}
