// One page of what the server holds, and what exists only in this tab.
//
// A class is one object for as long as the tab knows it, whatever it is renamed to. A draft is a class with no id: it
// has been named here, and has no example yet. `unsaved` and `typed` hold inputs that the server does not have.

import { get } from "./api.js";

const MOST_PINNED = 30;

/** The last reply of page/state, with `cards` and `builtin` as class objects, and `drafts`. */
export const state = { cards: [], builtin: [], drafts: [] };

/** Which part of it is asked for. `opened` maps a class's id to how many examples it shows. */
export const view = { search: "", count: 20, builtin_count: 20, rejected_count: 15, opened: new Map() };

const classes = new Map(); // by id
const listeners = [];
let pinned = [];
let latest;

export const subscribe = (listener) => listeners.push(listener);
export const session = () => state.session;
export const noun = () => (state.kind === "text" ? "sentence" : "photo");
export const isDraft = (target) => target.id === undefined;
export const hasUnsaved = (target) => target.unsaved.length > 0 || target.typed.trim() !== "";

const blank = (name) => ({ name, examples: 0, listed: 0, shown: [], learning: 0, answering: 0, unsaved: [], typed: "" });
const inUse = () => [...classes.values()].filter((target) => hasUnsaved(target) || target.learning);
const draftsKey = () => `warpedit-drafts-${state.created}`;

addEventListener("beforeunload", (event) => (state.drafts.length || inUse().length) && event.preventDefault());

export function announce() {
  sessionStorage.setItem(draftsKey(), JSON.stringify(state.drafts.map(({ name }) => name)));
  listeners.forEach((listener) => listener());
}

/** The object for a class that the server has described. */
export function classOf(entry) {
  if (!classes.has(entry.id)) classes.set(entry.id, blank(entry.name));
  return Object.assign(classes.get(entry.id), entry);
}

export function draft(name) {
  if (!state.drafts.some((one) => one.name === name)) state.drafts.push(blank(name));
  announce();
  return state.drafts.find((one) => one.name === name);
}

export function dropDraft(target) {
  state.drafts = state.drafts.filter((one) => one !== target);
  announce();
}

/** A draft becomes the class `id`. */
export function promote(target, id) {
  const other = classes.get(id);
  if (other && other !== target) {
    target.unsaved.push(...other.unsaved);
    target.typed = [other.typed, target.typed].filter(Boolean).join("\n");
  }
  target.id = id;
  classes.set(id, target);
  state.drafts = state.drafts.filter((one) => one !== target);
  pin(target);
}

/** A class that the server no longer has stays as a draft. */
export function demote(target) {
  if (isDraft(target)) return;
  classes.delete(target.id);
  state.cards = state.cards.filter((one) => one !== target);
  state.drafts.push(Object.assign(target, { id: undefined, examples: 0, listed: 0, shown: [] }));
}

/** Keep a class in view, however long the list. */
export function pin({ id }) {
  if (id !== undefined) pinned = [...pinned.filter((other) => other !== id), id].slice(-MOST_PINNED);
}

/** Resolves once `state` is at least as new as this call. */
export function refresh() {
  const mine = (latest = load(() => mine === latest).then((isShown) => isShown || latest));
  return mine;
}

async function load(isLatest) {
  const held = inUse();
  const fresh = await get("page/state", {
    ...view,
    opened: [...view.opened].map((pair) => pair.join(":")),
    pinned: [...pinned, ...held.map(({ id }) => id)],
    named: state.drafts.map(({ name }) => name),
  });
  if (!isLatest()) return false;
  const isFirst = state.created === undefined;
  for (const target of state.drafts) {
    const id = new Map(fresh.namesakes).get(target.name);
    if (id !== undefined) promote(target, id);
  }
  Object.assign(state, fresh, { cards: fresh.cards.map(classOf), builtin: fresh.builtin.map(classOf) });
  held.filter((target) => hasUnsaved(target) && !state.cards.includes(target)).forEach(demote);
  if (isFirst) state.drafts = JSON.parse(sessionStorage.getItem(draftsKey()) ?? "[]").map(blank);
  if (isFirst && state.drafts.length) return load(isLatest);
  announce();
  return true;
}
