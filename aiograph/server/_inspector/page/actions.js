// What changes a thread. All of it goes through the server's API, as from any other client.

import { get, post, threadPath } from "./api.js";
import { askEdit, askInput } from "./dialogs.js";
import { parse } from "./values.js";

function answerOf(text) {
  try {
    return parse(text);
  } catch {
    return text;
  }
}

const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (n) => n.toString(36)).join("");

export class Actions {
  /** The threads whose runs this page has started, and which have not ended. */
  busy = new Set();
  #last = {};

  /** `page` has `graphs`, `follow(thread)`, `refresh()` and `report(error)`. */
  constructor(page) {
    this.page = page;
  }

  /** Resolves once the server has taken the run. */
  async #run(thread, graph, body) {
    const context = graph === this.#last.graph ? this.#last.context : null; // No thread stores it.
    const terms = { assistant_id: graph, context, multitask_strategy: "reject", if_not_exists: "create" };
    const run = await post(`${threadPath(thread)}/runs`, { ...terms, ...body });
    this.busy.add(thread);
    this.page.follow(thread);
    this.#await(thread, run.run_id);
  }

  async #await(thread, run) {
    try {
      const failure = (await get(`${threadPath(thread)}/runs/${run}/join`))?.__error__;
      if (failure) this.page.report(new Error(`${failure.error}: ${failure.message}`));
    } catch (error) {
      this.page.report(error);
    }
    this.busy.delete(thread);
    this.page.refresh();
  }

  #askInput(title, graphs, thread, checkpoint) {
    askInput(title, graphs, this.#last, (graph, input, context) => {
      this.#last = { graph, input, context };
      return this.#run(thread, graph, { input, checkpoint });
    });
  }

  start() {
    this.#askInput("New run", this.page.graphs, newId());
  }

  stop(thread) {
    post("runs/cancel", { thread_id: thread, status: "all" }).catch(this.page.report);
  }

  /** What can be done from one step. */
  at({ thread_id: thread, served_as: graph, status }, step) {
    const isReachable = graph && !thread.includes("/"); // The API takes no such id.
    if (!isReachable || status === "running" || this.busy.has(thread)) return {};
    const { checkpoint_ns, checkpoint_id } = step;
    const checkpoint = step.is_newest && !checkpoint_ns ? null : { checkpoint_ns, checkpoint_id };
    const run = (body) => this.#run(thread, graph, body).catch(this.page.report);
    const own = this.page.graphs.filter(({ name }) => name === graph);
    return {
      run: () => run({ checkpoint }),
      answer: (id, text) => run({ command: { resume: { [id]: answerOf(text) } } }),
      send: !checkpoint_ns && (() => this.#askInput("Send input", own, thread, checkpoint)),
      edit: () =>
        askEdit(step, checkpoint_ns ? null : own[0].keys, async (values, as_node) => {
          await post(`${threadPath(thread)}/state`, { values, as_node, checkpoint });
          this.page.follow(thread, checkpoint_ns);
        }),
    };
  }
}
