// What changes a thread. The server checks all of it against the graph's schema before anything is stored.

import { ended, post } from "./api.js";
import { askContext, askEdit, askInput } from "./dialogs.js";
import { asMessages } from "./forms.js";
import { parse } from "./values.js";

function answerOf(text, schema) {
  try {
    const value = parse(text);
    return schema?.type === "string" && typeof value !== "string" ? text : value;
  } catch {
    return text;
  }
}

const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(3)), (n) => n.toString(36)).join("");

export class Actions {
  /** By graph: the input and the context of its last new run. The graph that was used last comes last. */
  #lastRuns = new Map();
  /** By thread: a context that was typed for it. */
  #contexts = new Map();
  /** The threads for which a request is on its way, or has started a run that the page does not show yet. */
  #sending = new Set();

  /** `page` has `graphs`, `follow(thread, ns)` and `report(error)`. */
  constructor(page) {
    this.page = page;
  }

  /** Resolves once the server has taken the run, to whether this call has started it. */
  async #run(thread, graph, body) {
    if (this.#sending.has(thread)) return false;
    this.#sending.add(thread);
    try {
      const context = this.#contexts.get(thread);
      const { run_id: run } = await post("inspector/run", { thread, graph, context, ...body });
      await this.page.follow(thread);
      ended(thread, run).catch(this.page.report);
      return true;
    } finally {
      this.#sending.delete(thread);
    }
  }

  start() {
    const thread = newId();
    askInput("New run", this.page.graphs, this.#lastRuns, async (graph, input, context) => {
      await this.#run(thread, graph, { input, context });
      this.#lastRuns.delete(graph);
      this.#lastRuns.set(graph, { input, context });
    });
  }

  stop(thread) {
    post("runs/cancel", { thread_id: thread, status: "all" }).catch(this.page.report);
  }

  /** What can be done from one step. */
  at({ thread_id: thread, served_as: name, status, run: underWay }, step) {
    const isReachable = name && !thread.includes("/"); // The API takes no such id.
    if (!isReachable || status === "running" || underWay) return {};
    const { checkpoint_ns, checkpoint_id } = step;
    const checkpoint = step.is_newest && !checkpoint_ns ? null : { checkpoint_ns, checkpoint_id };
    const run = (body) => this.#run(thread, name, body).catch(this.page.report);
    const graph = this.page.graphs.find((each) => each.name === name);
    const send = () => {
      const last = new Map([[name, { context: this.#contexts.get(thread) }]]);
      askInput("Send input", [graph], last, async (_, input, context) => {
        await this.#run(thread, name, { input, context, checkpoint });
        this.#contexts.set(thread, context);
      });
    };
    return {
      run: () => run({ checkpoint }),
      answer: (id, text, schema) => run({ answers: { [id]: answerOf(text, schema) } }),
      say: (key, text) => run({ input: { [key]: asMessages(text) } }),
      send: !checkpoint_ns && send,
      context: () =>
        askContext(graph, this.#contexts.get(thread), (given) => this.#contexts.set(thread, given)),
      edit: () =>
        askEdit(step, async (values, replaces, as_node) => {
          await post("inspector/edit", {
            thread,
            values,
            replaces,
            as_node,
            checkpoint,
            seen: checkpoint_id,
          });
          this.page.follow(thread, checkpoint_ns);
        }),
    };
  }
}
