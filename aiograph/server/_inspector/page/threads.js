// The list of threads, and searching it.

import { read } from "./api.js";
import { badge, byId, html, when } from "./dom.js";
import { List } from "./list.js";

const PAGE = 100;
const MOST = 10_000;

const about = ({ updated_at, graph, metadata }) =>
  [when(updated_at), graph, ...Object.values(metadata).filter((value) => typeof value === "string")]
    .filter(Boolean)
    .join(" · ")
    .slice(0, 300);

export class Threads {
  #limit = PAGE;
  #asked = 0;

  constructor(onSelect, onError) {
    const again = (limit) => {
      this.#limit = limit;
      this.refresh().catch(onError);
    };
    this.list = new List(byId("threads"), {
      height: 52,
      idOf: (thread) => thread.thread_id,
      render: (thread) => [
        html("b", { title: thread.thread_id }, thread.thread_id),
        badge(thread.status),
        html("small", { title: about(thread) }, about(thread)),
      ],
      onSelect,
      onEnd: () => {
        if (this.list.items.length === this.#limit && this.#limit < MOST)
          again(Math.min(2 * this.#limit, MOST));
      },
    });
    for (const id of ["search", "status"]) byId(id).addEventListener("input", () => again(PAGE));
    byId("search").addEventListener("keydown", async ({ key }) => {
      if (key === "Enter" || key === "ArrowDown") this.list.root.focus();
      // The list may still be that of an earlier search.
      const first = key === "Enter" && (await this.refresh().catch(onError))?.[0];
      if (first) onSelect(first);
    });
  }

  async refresh() {
    const asked = ++this.#asked;
    const query = { text: byId("search").value, status: byId("status").value, limit: this.#limit };
    const found = await read("threads", query);
    if (asked === this.#asked) this.list.setItems(found);
    return found;
  }
}
