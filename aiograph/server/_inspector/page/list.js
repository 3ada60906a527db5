// A list of any length that works by keyboard. Only the rows in view exist.

import { html, show } from "./dom.js";

const SPARE = 5;
const TALLEST = 15_000_000; // Browsers lay out nothing much taller, so a longer list scrolls faster.

export class List {
  items = [];
  selected = null;

  constructor(root, { height, idOf, render, onSelect, onEnd = () => {} }) {
    Object.assign(this, { root, height, idOf, render, onSelect, onEnd, canvas: html("div") });
    root.role = "listbox";
    root.tabIndex = 0;
    root.append(this.canvas);
    root.addEventListener("scroll", () => this.draw());
    root.addEventListener("keydown", (event) => this.#press(event));
    root.addEventListener("pointerdown", (event) => {
      const row = event.target.closest("[role=option]");
      if (row) this.#choose(row.ariaPosInSet - 1);
    });
    new ResizeObserver(() => this.draw()).observe(root);
  }

  get index() {
    return this.items.findIndex((item) => this.idOf(item) === this.selected);
  }

  get #scale() {
    const [full, view] = [this.items.length * this.height, this.root.clientHeight];
    return full > TALLEST ? (full - view) / (TALLEST - view) : 1;
  }

  /** `added` rows came in at the top, and must not move those that are being read. */
  setItems(items, added = 0) {
    this.items = items;
    this.root.classList.toggle("empty", !items.length);
    this.canvas.style.height = `${Math.min(items.length * this.height, TALLEST)}px`;
    if (this.root.scrollTop) this.root.scrollTop += (added * this.height) / this.#scale;
    this.draw();
  }

  select(id) {
    if (id === this.selected) return;
    this.selected = id;
    this.reveal();
  }

  reveal() {
    const [top, scale] = [this.index * this.height, this.#scale];
    const least = (top + this.height - this.root.clientHeight) / scale;
    if (top >= 0) this.root.scrollTop = Math.min(top / scale, Math.max(this.root.scrollTop, least));
    this.draw();
  }

  draw() {
    const { root, height, items } = this;
    const offset = root.scrollTop * this.#scale;
    const first = Math.max(Math.floor(offset / height) - SPARE, 0);
    const end = Math.ceil((offset + root.clientHeight) / height) + SPARE;
    root.removeAttribute("aria-activedescendant");
    const rows = items.slice(first, end).map((item, at) => {
      const [index, selected] = [first + at, this.idOf(item) === this.selected];
      if (selected) root.setAttribute("aria-activedescendant", `${root.id}-${index}`);
      const attributes = {
        id: `${root.id}-${index}`,
        role: "option",
        "aria-selected": String(selected),
        "aria-posinset": index + 1,
        "aria-setsize": items.length,
        style: { top: `${index * height - offset + root.scrollTop}px`, height: `${height}px` },
      };
      return html("div", attributes, this.render(item, index));
    });
    show(this.canvas, rows);
    if (end >= items.length) this.onEnd();
  }

  #choose(index) {
    const item = this.items[Math.max(0, Math.min(index, this.items.length - 1))];
    if (!item) return;
    this.select(this.idOf(item));
    this.onSelect(item);
    setTimeout(() => this.root.contains(document.activeElement) || this.#refocus());
  }

  #refocus() {
    if (document.activeElement === document.body) this.root.focus(); // The clicked row has been replaced.
  }

  #press(event) {
    const page = Math.floor(this.root.clientHeight / this.height);
    const all = this.items.length + 1;
    const moves = {
      ArrowDown: 1,
      j: 1,
      ArrowUp: -1,
      k: -1,
      PageDown: page,
      PageUp: -page,
      End: all,
      Home: -all,
    };
    if (!(event.key in moves) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    this.#choose(this.index + moves[event.key]);
  }
}
