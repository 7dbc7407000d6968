// What the server holds, and the classes that were named here and have no example yet.

import { get } from "./api.js";

export const state = {
  name: "",
  kind: "image",
  read_only: false,
  classes: [],
  confusions: [],
  log: [],
  thumbnails: new Set(),
  drafts: [],
  opened: new Set(), // ids of the classes that show every example
};

const listeners = [];
let asked = 0;
let shown = 0;

export const subscribe = (listener) => listeners.push(listener);
export const announce = () => listeners.forEach((listener) => listener());

export const session = () => state.log.at(-1)?.session;
export const noun = () => (state.kind === "text" ? "sentence" : "photo");
export const classNamed = (name) => state.classes.find((entry) => entry.name === name);

/** A model's own classes have no examples and take none. */
export const isTaught = (entry) => entry.examples > 0;

/** How to name a class to the server. Only a model's own classes can share a name. */
export const handle = (entry) =>
  state.classes.some((other) => other.name === entry.name && other.id !== entry.id) ? `#${entry.id}` : entry.name;

export async function refresh() {
  const ticket = ++asked;
  const fresh = await get(`page/state?${new URLSearchParams([...state.opened].map((id) => ["opened", id]))}`);
  if (ticket < shown) return;
  shown = ticket;
  Object.assign(state, fresh, { thumbnails: new Set(fresh.thumbnails) });
  setDrafts(JSON.parse(sessionStorage.getItem(draftsKey()) ?? "[]"));
}

export function setDrafts(names) {
  state.drafts = [...new Set(names)].filter((name) => !classNamed(name));
  sessionStorage.setItem(draftsKey(), JSON.stringify(state.drafts));
  announce();
}

const draftsKey = () => `warpedit-drafts-${state.log[0].created}`;
