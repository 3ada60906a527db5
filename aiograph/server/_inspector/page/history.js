// A thread's checkpoints as a tree, newest first. Each branch has a lane.

import { read } from "./api.js";
import { byId, counted, duration, html, moment, svg } from "./dom.js";
import { List } from "./list.js";

const FIRST_PAGE = 500;
const PAGE = 5000;
const ROW = 32;
const LANE = 14;
const LANES = 8; // Further branches share the last.
const SOURCES = { input: "input", update: "edit", fork: "fork" };

export const titleOf = (step) =>
  SOURCES[step.source] ?? step.nodes.join(", ").replace(/^__start__$/, "start");

/** Give each step its `lane`, the lanes that end in it from above, and those that go on below it. */
function assignLanes(steps) {
  let awaited = [];
  let [below, widest] = [[], 1];
  for (const step of steps) {
    const ending = awaited.flatMap((id, lane) => (id === step.checkpoint_id ? [lane] : []));
    const lane = ending[0] ?? [...awaited, null].indexOf(null);
    const passing = below.filter((each) => !ending.includes(each));
    for (const each of ending) awaited[each] = null;
    awaited[lane] = step.parent_id;
    below = step.parent_id ? [...passing, lane] : passing;
    widest = Math.max(widest, lane + 1);
    Object.assign(step, { lane, ending, passing });
  }
  return Math.min(widest, LANES);
}

function branches({ lane, ending, passing, parent_id, source }, lanes) {
  const x = (each) => (Math.min(each, LANES - 1) + 0.5) * LANE;
  const line = (each, d) => svg("path", { d, class: `lane-${each % 4}` });
  return svg(
    "svg",
    { width: lanes * LANE, height: ROW, "aria-hidden": "true" },
    passing.map((each) => line(each, `M${x(each)} 0V${ROW}`)),
    ending.map((each) => line(each, `M${x(each)} 0Q${x(each)} ${ROW / 2} ${x(lane)} ${ROW / 2}`)),
    parent_id && line(lane, `M${x(lane)} ${ROW / 2}V${ROW}`),
    svg("circle", { cx: x(lane), cy: ROW / 2, r: 4, class: `lane-${lane % 4} ${source}` }),
  );
}

export class History {
  #place = null;
  #lanes = 1;
  #byId = new Map();

  constructor(onSelect, onError) {
    this.onError = onError;
    this.list = new List(byId("history"), {
      height: ROW,
      idOf: (step) => step.checkpoint_id,
      render: (step) => this.#row(step),
      onSelect,
    });
  }

  get newest() {
    return this.list.items[0]?.checkpoint_id ?? null;
  }

  #row(step) {
    const parent = step.source === "loop" && this.#byId.get(step.parent_id);
    return [
      branches(step, this.#lanes),
      html("small", { class: "number" }, step.step),
      html("span", { class: step.source, title: titleOf(step) }, titleOf(step)),
      parent && html("small", {}, duration(moment(step.created_at) - moment(parent.created_at))),
    ];
  }

  #set(steps, added) {
    this.#lanes = assignLanes(steps);
    this.#byId = new Map(steps.map((step) => [step.checkpoint_id, step]));
    this.list.setItems(steps, added);
    byId("step-count").textContent = steps.length ? counted(steps.length, "step") : "";
  }

  /** Turn to another thread or subgraph. */
  open(thread, ns) {
    this.#place = { thread, ns };
    this.#set([]);
  }

  /** Fetch what is new. Older pages follow in the background. */
  async refresh() {
    const [place, after] = [this.#place, this.newest];
    const found = await read("steps", { ...place, after, limit: FIRST_PAGE }).catch((error) => {
      if (error.status !== 404 || !after) throw error;
    });
    if (place !== this.#place) return;
    if (!found) {
      this.open(place.thread, place.ns); // It was pruned or rolled back.
      return this.refresh();
    }
    while (after && found.length && found.length % FIRST_PAGE === 0) {
      const before = found.at(-1).checkpoint_id;
      const page = await read("steps", { ...place, after, before, limit: PAGE });
      found.push(...page);
      if (page.length < PAGE) break;
    }
    if (place !== this.#place || !found.length) return;
    this.#set([...found, ...this.list.items], found.length);
    if (!after && found.length === FIRST_PAGE) this.#loadOlder(place).catch(this.onError);
  }

  async #loadOlder(place) {
    const before = this.list.items.at(-1).checkpoint_id;
    const page = await read("steps", { ...place, before, limit: PAGE });
    if (place !== this.#place) return;
    const wasMissing = this.list.index < 0;
    this.#set([...this.list.items, ...page]);
    if (wasMissing) this.list.reveal();
    if (page.length === PAGE) await this.#loadOlder(place);
  }
}
