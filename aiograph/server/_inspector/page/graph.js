// The picture of a graph, from the server's layout, and which of its nodes are lit.

import { read } from "./api.js";
import { byId, html, show, svg } from "./dom.js";

const MARGIN = 12;

function arrow({ points, conditional, label }) {
  const [start, ...rest] = points;
  return svg(
    "g",
    { class: conditional ? "edge conditional" : "edge" },
    svg("path", { d: `M${start}C${rest.join(" ")}`, "marker-end": "url(#tip)" }),
    label && svg("text", { x: label.at[0], y: label.at[1] }, label.text),
  );
}

export class Picture {
  #shapes = new Map();
  #asked = null;
  #lights = [];

  constructor() {
    byId("zoom").addEventListener("click", ({ target }) => {
      target.ariaPressed = byId("graph").classList.toggle("zoomed");
    });
  }

  /** `subject` names a served graph, or a thread. `version` changes when the picture may have. */
  async load(subject, version = "") {
    const asked = JSON.stringify([subject, version]);
    if (asked === this.#asked) return;
    this.#asked = asked;
    byId("graph-note").textContent = subject.graph ?? "as this thread ran it";
    try {
      const layout = await read("layout", subject);
      if (asked === this.#asked) this.#draw(layout);
    } catch (error) {
      if (asked !== this.#asked) return;
      if (!error.status) this.#asked = null;
      show(byId("graph"), html("p", { class: "hint" }, error.message));
    }
  }

  #draw({ width, height, nodes, boxes, edges }) {
    this.#shapes.clear();
    const shape = (kind, { path, label, ...box }) => {
      const isEnd = ["__start__", "__end__"].includes(path.at(-1));
      const middle = { x: box.x + box.width / 2, y: box.y + box.height / 2 };
      const group = svg(
        "g",
        { class: isEnd ? `${kind} end` : kind },
        svg("rect", { ...box, rx: isEnd ? box.height / 2 : 7 }),
        svg("text", kind === "box" ? { x: box.x + 8, y: box.y + 13 } : middle, label),
      );
      this.#shapes.set(JSON.stringify(path), group);
      return group;
    };
    const [across, down] = [width + 2 * MARGIN, height + 2 * MARGIN];
    const tip = {
      id: "tip",
      viewBox: "0 0 8 8",
      refX: 8,
      refY: 4,
      markerWidth: 6,
      markerHeight: 6,
      orient: "auto",
    };
    const picture = svg(
      "svg",
      {
        viewBox: `${-MARGIN} ${-MARGIN} ${across} ${down}`,
        width: across * 1.15,
        height: down * 1.15,
      },
      svg("marker", tip, svg("path", { d: "M0 0L8 4L0 8z" })),
      boxes.map((box) => shape("box", box)),
      edges.map(arrow),
      nodes.map((node) => shape("node", node)),
    );
    show(byId("graph"), picture);
    this.light(this.#lights);
  }

  /** Pairs of a node's path and its state. A later pair wins. */
  light(lights) {
    this.#lights = lights;
    for (const group of this.#shapes.values()) delete group.dataset.state;
    for (const [path, state] of lights)
      this.#shapes.get(JSON.stringify(path))?.setAttribute("data-state", state);
  }
}
