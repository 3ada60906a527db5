// Lists of messages as a transcript, and the reply that is being streamed.

import { counted, html, show } from "./dom.js";
import { kept } from "./memory.js";
import { isNested, long, more, parse, prose, tree } from "./values.js";

const LATEST = 50;
const BLOCK = 2000; // A reply grows in blocks, or each token would wrap all of it again.
const SPEAKERS = ["user", "human", "assistant", "ai", "system", "developer"];
const TEXTS = ["text", "input_text", "output_text"];
const ROLES = { human: "user", ai: "assistant", AIMessageChunk: "assistant" };

export const isMessage = (value) =>
  isNested(value) &&
  ("content" in value || "tool_calls" in value) &&
  typeof (value.role ?? value.type) === "string";

/** A message may also be a pair of a role and its text. */
const unpaired = (value) =>
  Array.isArray(value) && value.length === 2 && SPEAKERS.includes(value[0])
    ? { role: value[0], content: value[1] }
    : value;

const roleOf = (message) => ROLES[message.role ?? message.type] ?? message.role ?? message.type;

/** The name and the messages of each conversation in a state. */
export function conversations(values) {
  const lists = Array.isArray(values) ? [["", values]] : Object.entries(isNested(values) ? values : {});
  return lists
    .filter(([, list]) => Array.isArray(list) && list.length > 0)
    .map(([name, list]) => [name, list.map(unpaired)])
    .filter(([, list]) => list.every(isMessage));
}

const blocksOf = (content) => (Array.isArray(content) ? content : content ? [content] : []);
const textOf = (block) =>
  typeof block === "string" ? block : TEXTS.includes(block?.type) ? block.text : null;

/** LangChain's and OpenAI's ways to write a call. */
function callOf({ id, name, args, function: called }) {
  if (!called) return { id, name, args };
  try {
    return { id, name: called.name, args: parse(called.arguments) };
  } catch {
    return { id, name: called.name, args: called.arguments };
  }
}

const callsOf = (message) =>
  [message.tool_calls, message.invalid_tool_calls].filter(Array.isArray).flat().filter(isNested).map(callOf);

const content = (message, path) =>
  blocksOf(message.content)
    .filter((block) => !(block?.type === "tool_use" && message.tool_calls?.length))
    .map((block, at) => prose(textOf(block) ?? block, `${path}/${at}`));

function usageOf({ usage_metadata, usage }) {
  const counts = usage_metadata ?? usage ?? {};
  const { input_tokens = counts.prompt_tokens, output_tokens = counts.completion_tokens } = counts;
  return typeof output_tokens === "number" && `${input_tokens} in, ${counted(output_tokens, "token")} out`;
}

/** `results` has the tool messages by the id of their call, to show each under that call. */
export function messageView(message, path, results = new Map()) {
  const role = String(roleOf(message));
  const call = ({ id, name, args }, at) => {
    const result = results.get(id);
    const classes = result?.status === "error" ? "result failed" : "result";
    return html(
      "div",
      { class: "call" },
      html("b", {}, String(name)),
      tree(args ?? {}, `${path}/call/${at}`),
      result && html("div", { class: classes }, content(result, `${path}/result/${at}`)),
    );
  };
  return html(
    "article",
    { class: "message", "data-role": role },
    html("h4", {}, role, message.name && ` · ${message.name}`, html("small", {}, usageOf(message))),
    content(message, path),
    callsOf(message).map(call),
  );
}

export function transcript(name, messages) {
  const rows = [];
  const callers = new Map(); // Models use an id again, so a result belongs to the last call with it.
  for (const [at, message] of messages.entries()) {
    const results = callers.get(message.tool_call_id);
    if (results && !results.has(message.tool_call_id)) {
      results.set(message.tool_call_id, message);
      continue;
    }
    rows.push([message, `chat/${name}/${at}`, new Map()]);
    for (const { id } of callsOf(message)) if (id) callers.set(id, rows.at(-1)[2]);
  }
  const upTo = (end) => {
    const start = Math.max(end - LATEST, 0);
    const earlier = start > 0 ? [more(counted(start, "earlier message"), () => upTo(start))] : [];
    return [...earlier, ...rows.slice(start, end).map((row) => messageView(...row))];
  };
  return upTo(rows.length);
}

/** The field in which a person types the next message. `send` resolves to whether it was taken. */
export function composer(thread, send) {
  const field = kept(`say/${thread}`, () =>
    html("input", { id: "say", "aria-label": "Message", placeholder: "Message (m)", required: true }),
  );
  const onsubmit = async (event) => {
    event.preventDefault();
    const text = field.value;
    if (send && (await send(text)) && field.value === text) field.value = "";
  };
  const button = html("button", { class: "primary", disabled: !send }, "Send");
  return html("form", { class: "filters", onsubmit }, field, button);
}

/** The messages that a run has streamed and that no step has stored yet. */
export class Streamed {
  element = html("div", { "aria-live": "polite" });
  #byId = new Map();

  add(message) {
    const key = message.id ?? "";
    if (message.type === "remove") return this.drop(new Set([key]));
    const text = blocksOf(message.content).map(textOf).join("");
    if (!text) return;
    if (!this.#byId.has(key)) {
      const role = String(roleOf(message));
      const article = html("article", { class: "message", "data-role": role }, html("h4", {}, role));
      article.append(html("p", { class: "prose" }));
      this.#byId.set(key, article);
      this.element.append(article);
    }
    const whole = this.#byId.get(key).lastChild;
    const length = whole.lastChild?.textContent.length ?? Infinity;
    if (length > 2 * BLOCK || (length > BLOCK && /^\s/.test(text)))
      whole.append(html("span", { class: "block" }));
    whole.lastChild.append(...html("span", {}, long(text)).childNodes);
  }

  drop(ids) {
    for (const [id, article] of this.#byId) if (ids.has(id)) article.hidden = true;
  }

  clear() {
    this.#byId.clear();
    show(this.element);
  }
}
