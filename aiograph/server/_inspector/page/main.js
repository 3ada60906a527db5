// Ties the panes together. The address says what is shown, and polling keeps it current, whoever runs it.

import { Actions } from "./actions.js";
import { read } from "./api.js";
import { badge, byId, counted, html, show } from "./dom.js";
import { Picture } from "./graph.js";
import { History } from "./history.js";
import { stepView } from "./step.js";
import { Threads } from "./threads.js";

const POLL = { running: 200, resting: 1000, threads: 3000 };

/** Without a `step`, the page follows the newest. */
let place = {};
let shown = {};
let graphs = [];
let timer, isRefreshing, isStale, pollError;
let listedAt = 0;

function report(error) {
  const dismiss = html("button", { class: "link", onclick: () => show(byId("notice")) }, "Dismiss");
  show(byId("notice"), html("span", {}, error.message), dismiss);
}

function go(to, { replace = false } = {}) {
  const address = `#${new URLSearchParams(Object.entries(to).filter(([, value]) => value))}`;
  if (address !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", address);
  arrive();
}

function follow(thread, ns) {
  show(byId("notice"));
  go({ thread, ns });
}

const picture = new Picture();
const threads = new Threads((thread) => follow(thread.thread_id), report);
const steps = new History(({ checkpoint_id: id }) => {
  go({ ...place, step: id === steps.newest ? "" : id }, { replace: true });
}, report);
const actions = new Actions({
  follow,
  refresh,
  report,
  get graphs() {
    return graphs;
  },
});

/** The names of the nodes that a namespace runs through. */
const pathOf = (ns) =>
  ns
    .split("|")
    .filter((part) => !/^\d*$/.test(part))
    .map((part) => part.split(":")[0]);

function arrive() {
  const before = place;
  place = {
    thread: "",
    ns: "",
    step: "",
    ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))),
  };
  if (place.thread !== before.thread || place.ns !== before.ns) {
    shown = {};
    steps.open(place.thread, place.ns);
    picture.light([]);
    threads.list.select(place.thread);
    show(byId("heading"), html("b", {}, place.thread));
    show(byId("step"));
    const up = html("button", { class: "link", onclick: () => follow(place.thread) }, "thread");
    show(byId("trail"), place.ns && [up, pathOf(place.ns).map((name) => ` › ${name}`)]);
  }
  refresh();
}

function showThread(thread) {
  const tokens = thread.usage.total_tokens;
  show(
    byId("heading"),
    html("b", {}, thread.thread_id),
    badge(thread.status),
    tokens > 0 && html("small", {}, counted(tokens, "token")),
    thread.error && html("small", { class: "failure", title: thread.error }, thread.error),
  );
}

function light(thread, step) {
  const outer = pathOf(place.ns);
  const [within, outside] = thread.served_as ? [outer, 0] : [[], outer.length];
  const each = (paths, state) => paths.map((path) => [[...within, ...path], state]);
  const named = (tasks) => tasks.map((task) => [task.node]);
  picture.light([
    ...each(step.source === "loop" ? step.nodes.map((node) => [node]) : [], "ran"),
    ...each(step.is_newest ? step.waiting : named(step.next), "waiting"),
    ...each(named(step.next.filter((task) => task.status === "failed")), "failed"),
    ...thread.running.map((path) => [path.slice(outside), "running"]),
  ]);
}

async function update() {
  const at = place;
  const where = { thread: at.thread, ns: at.ns };
  const thread = await read("thread", where).catch((error) => {
    if (error.status !== 404 || !actions.busy.has(at.thread)) throw error; // Else its run has yet to begin.
  });
  if (!thread || at !== place) return;
  const standing = JSON.stringify([thread, actions.busy.has(at.thread)]);
  const hasMoved = standing !== shown.standing || thread.status === "running";
  if (thread.status !== shown.status) listedAt = 0;
  if (hasMoved) await steps.refresh();
  if (at !== place) return;
  showThread(thread);
  shown.status = thread.status;
  byId("stop").hidden = !actions.busy.has(at.thread);
  picture.load(thread.served_as ? { graph: thread.served_as } : where, thread.served_as ? "" : steps.newest);
  const id = at.step || steps.newest;
  steps.list.select(id);
  if (!id || (!hasMoved && id === shown.id)) return;
  const step = await read("step", { ...where, checkpoint: id });
  if (at !== place) return;
  const possible = actions.at(thread, step);
  const content = JSON.stringify([step, Object.keys(possible)]);
  if (content !== shown.content) {
    const hadFocus = byId("step").contains(document.activeElement);
    show(byId("step"), stepView(step, { ...possible, enter: (ns) => follow(at.thread, ns) }));
    if (hadFocus) byId("step").focus();
  }
  light(thread, step);
  shown = { standing, status: thread.status, id, content };
}

/** One at a time. A call that comes meanwhile makes it go round again. */
async function refresh() {
  isStale = true;
  if (isRefreshing) return;
  clearTimeout(timer);
  [isRefreshing, isStale] = [true, false];
  const began = Date.now();
  try {
    if (place.thread) await update();
    if (pollError && byId("notice").firstChild?.textContent === pollError) show(byId("notice"));
    pollError = null;
  } catch (error) {
    if (error.message !== pollError && !byId("notice").firstChild) report(error);
    pollError = error.message;
  }
  if (Date.now() > listedAt) {
    listedAt = Infinity;
    threads
      .refresh()
      .then(chooseFirst, report)
      .finally(() => {
        if (listedAt) listedAt = Date.now() + Math.max(POLL.threads, 10 * (Date.now() - began));
      });
  }
  isRefreshing = false;
  const isLive = shown.status === "running" || actions.busy.has(place.thread);
  if (isStale) refresh();
  else if (!document.hidden)
    timer = setTimeout(refresh, Math.max(isLive ? POLL.running : POLL.resting, 3 * (Date.now() - began)));
}

function chooseFirst() {
  if (place.thread) return;
  if (threads.list.items.length) return go({ thread: threads.list.items[0].thread_id }, { replace: true });
  if (graphs.length) picture.load({ graph: graphs[0].name });
  const hint = graphs.length
    ? "There is no thread yet. Start one with New run."
    : "This database has no threads.";
  show(byId("step"), html("p", { class: "hint" }, hint));
}

const FOCUS = { "/": "#search", t: "#threads", h: "#history", s: "#step", a: ".question input" };

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") return byId("history").focus();
  if (event.target.matches("input, textarea, select")) return;
  const pane = FOCUS[event.key] && document.querySelector(FOCUS[event.key]);
  const button =
    /^[a-z]$/.test(event.key) && document.querySelector(`[aria-keyshortcuts=${event.key}]:not([hidden])`);
  if (pane) pane.focus();
  else if (button) button.click();
  if (pane || button) event.preventDefault();
});
byId("start").addEventListener("click", () => actions.start());
byId("stop").addEventListener("click", () => actions.stop(place.thread));

try {
  graphs = await read("graphs");
  byId(graphs.length ? "start" : "read-only").hidden = false;
  addEventListener("popstate", arrive);
  document.addEventListener("visibilitychange", refresh);
  arrive();
} catch (error) {
  report(error);
}
