// Ties the panes together. The address says what is shown, and polling keeps it current, whoever runs it.

import { Actions } from "./actions.js";
import { events, read } from "./api.js";
import { Streamed } from "./chat.js";
import { badge, byId, clipped, counted, html, show } from "./dom.js";
import { Picture } from "./graph.js";
import { History } from "./history.js";
import { keepingFocus } from "./memory.js";
import { stepView } from "./step.js";
import { Threads } from "./threads.js";

const POLL = { running: 200, resting: 1000, threads: 3000 };

/** Without a `step`, the page follows the newest. */
let place = {};
let shown = {};
let graphs = [];
let listening = {};
let timer, refreshing, isStale, pollError;
let listedAt = 0;

function report(error) {
  const dismiss = html("button", { class: "link", onclick: () => show(byId("notice")) }, "Dismiss");
  show(byId("notice"), html("span", {}, clipped(error.message, 500)), dismiss);
}

function go(to, { replace = false } = {}) {
  const address = `#${new URLSearchParams(Object.entries(to).filter(([, value]) => value))}`;
  if (address !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", address);
  return arrive();
}

/** Resolves once the page shows the thread as it is now. */
function follow(thread, ns) {
  show(byId("notice"));
  return go({ thread, ns });
}

const picture = new Picture();
const streamed = new Streamed();
const threads = new Threads((thread) => follow(thread.thread_id), report);
const steps = new History(({ checkpoint_id: id }) => {
  go({ ...place, step: id === steps.newest ? "" : id }, { replace: true });
}, report);
const actions = new Actions({
  follow,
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
    [shown, pollError] = [{}, null];
    show(byId("notice"));
    listen(null);
    steps.open(place.thread, place.ns);
    picture.light([]);
    threads.list.select(place.thread);
    show(byId("heading"), html("b", {}, place.thread));
    show(byId("step"));
    const up = html("button", { class: "link", onclick: () => follow(place.thread) }, "thread");
    show(byId("trail"), place.ns && [up, pathOf(place.ns).map((name) => ` › ${name}`)]);
  }
  return refresh();
}

/** Show the tokens of a run as they come. With `null`, stop. */
async function listen(run) {
  if (run === listening.run) return;
  listening.control?.abort();
  listening = { run, control: new AbortController() };
  streamed.clear();
  if (!run) return;
  try {
    for await (const [name, data] of events(place.thread, run, listening.control.signal))
      if (name === "messages" && run === listening.run) streamed.add(data[0]);
  } catch {
    // Polling tells of a server that is gone.
  }
}

function showThread(thread) {
  const tokens = thread.usage.total_tokens;
  show(
    byId("heading"),
    html("b", {}, thread.thread_id),
    badge(thread.status),
    tokens > 0 && html("small", {}, counted(tokens, "token")),
    thread.error && html("small", { class: "failure", title: thread.error }, thread.error.slice(0, 500)),
  );
}

function light(thread, step) {
  const outer = pathOf(place.ns);
  const [within, outside] = thread.is_drawn ? [outer, 0] : [[], outer.length];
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
  const thread = await read("thread", where);
  if (at !== place) return;
  const standing = JSON.stringify(thread);
  const isLive = thread.status === "running" || thread.run !== null;
  const hasMoved = standing !== shown.standing || isLive;
  if (thread.status !== shown.status) listedAt = 0;
  if (hasMoved) await steps.refresh();
  if (at !== place) return;
  showThread(thread);
  Object.assign(shown, { status: thread.status, isLive });
  byId("stop").hidden = !thread.run;
  picture.load(thread.is_drawn ? { graph: thread.served_as } : where, thread.is_drawn ? "" : steps.newest);
  const id = at.step || steps.newest;
  steps.list.select(id);
  if (!id || (!hasMoved && id === shown.id)) return;
  const step = await read("step", { ...where, checkpoint: id });
  if (at !== place) return;
  const possible = actions.at(thread, step);
  const content = JSON.stringify([step, Object.keys(possible), thread.metadata, thread.events]);
  if (content !== shown.content) {
    const all = { ...possible, streamed, enter: (ns) => follow(at.thread, ns) };
    keepingFocus(byId("step"), () => show(byId("step"), stepView(step, thread, all)));
  }
  light(thread, step);
  shown = { standing, status: thread.status, isLive, id, content };
  listen(thread.run);
}

/** One at a time. A call that comes meanwhile makes it go round again, and resolves after that. */
function refresh() {
  isStale = true;
  refreshing ??= (async () => {
    clearTimeout(timer);
    let began;
    while (isStale) {
      [isStale, began] = [false, Date.now()];
      await poll(began);
    }
    refreshing = null;
    const pause = Math.max(shown.isLive ? POLL.running : POLL.resting, 3 * (Date.now() - began));
    if (!document.hidden) timer = setTimeout(refresh, pause);
  })();
  return refreshing;
}

async function poll(began) {
  try {
    if (place.thread) await update();
    if (pollError && byId("notice").firstChild?.textContent === pollError) show(byId("notice"));
    pollError = null;
  } catch (error) {
    if (error.message !== pollError) report(error);
    pollError = error.message;
  }
  if (Date.now() <= listedAt) return;
  listedAt = Infinity;
  threads
    .refresh()
    .then(chooseFirst, report)
    .finally(() => {
      if (listedAt) listedAt = Date.now() + Math.max(POLL.threads, 10 * (Date.now() - began));
    });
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

const FOCUS = {
  "/": "#search",
  "?": "#find",
  t: "#threads",
  h: "#history",
  s: "#step",
  a: ".question input",
  m: "#say",
};

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") {
    event.preventDefault(); // It would empty a search field.
    return byId("history").focus();
  }
  if (event.target.matches("input, textarea, select")) return;
  const pane = FOCUS[event.key] && document.querySelector(FOCUS[event.key]);
  const button =
    /^[a-z]$/.test(event.key) && document.querySelector(`[aria-keyshortcuts=${event.key}]:not([hidden])`);
  if (pane) pane.focus();
  else if (button) button.click();
  if (pane || button) event.preventDefault();
});
// The second click of a double click would land on whatever button has come in the first one's place.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button:not(.link)")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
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
