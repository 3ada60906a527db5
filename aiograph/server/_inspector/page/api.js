// Talking to the server.

import { askToken } from "./dialogs.js";
import { parse } from "./values.js";

const TOKEN = "aiograph-token";
let asking = null;

async function request(url, options = {}) {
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
    return request(url, options);
  }
  const text = await response.text();
  if (response.ok) return text.trim() ? parse(text) : null;
  const detail = text.startsWith("{") ? JSON.parse(text).detail : `The server answered ${response.status}.`;
  throw Object.assign(new Error(detail), { status: response.status });
}

/** The inspector's own data. */
export function read(name, query = {}) {
  return request(`data/${name}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`);
}

/** The routes of the API. */
export const get = (path) => request(`../${path}`);
export const post = (path, body) => request(`../${path}`, { method: "POST", body: JSON.stringify(body) });

export const threadPath = (thread) => `threads/${encodeURIComponent(thread)}`;
