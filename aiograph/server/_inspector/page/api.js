// Talking to the server.

import { askToken } from "./dialogs.js";
import { parse } from "./values.js";

const TOKEN = "aiograph-token";
let asking = null;

async function respond(url, options = {}) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = token ? { Authorization: `Bearer ${token}`, "X-Api-Key": token } : {};
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new Error("The server does not answer. Check that it is still running.");
  });
  if (response.status === 401) {
    if (token === sessionStorage.getItem(TOKEN)) {
      asking ??= askToken(token !== null).then((given) => sessionStorage.setItem(TOKEN, given));
      await asking;
      asking = null;
    }
    return respond(url, options);
  }
  if (response.ok) return response;
  const text = await response.text();
  const detail = text.startsWith("{") ? JSON.parse(text).detail : `The server answered ${response.status}.`;
  throw Object.assign(new Error(detail), { status: response.status });
}

async function request(url, options) {
  const text = await (await respond(url, options)).text();
  return text.trim() ? parse(text) : null;
}

/** The inspector's own data. */
export function read(name, query = {}) {
  return request(`data/${name}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`);
}

/** A route of the API, or under `inspector/` one of the page's own. */
export const post = (path, body) => request(`../${path}`, { method: "POST", body: JSON.stringify(body) });

const runPath = (thread, run) => `../threads/${encodeURIComponent(thread)}/runs/${run}`;

/** Resolves when the run has ended, and rejects with its error. */
export async function ended(thread, run) {
  const failure = (await request(`${runPath(thread, run)}/join`))?.__error__;
  if (failure) throw new Error(`${failure.error}: ${failure.message}`);
}

/** The name and the data of each event of a run, until it ends or `signal` aborts. */
export async function* events(thread, run, signal) {
  const path = `${runPath(thread, run)}/stream?stream_mode=messages-tuple`;
  const reader = (await respond(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done;) {
    const frames = (rest + part.value).split(/\r?\n\r?\n/);
    rest = frames.pop();
    for (const frame of frames) {
      const [name, data] = ["event", "data"].map((key) => frame.match(`(?:^|\n)${key}: ?([^\r\n]*)`)?.[1]);
      if (name && data) yield [name.split("|")[0], parse(data)];
    }
  }
}
