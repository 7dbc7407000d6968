// Thumbnails. They are fetched, because an <img> cannot send the token.

import { request } from "./api.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { announce, state } from "./state.js";

const MOST_KEPT = 2000;
const MOST_AT_ONCE = 4; // of a browser's six connections, so that a change never waits behind pictures

const fetched = new Map(); // from a thumbnail's path to {ready, address}, the least recently used first
const previews = new WeakMap();
const queues = Array(MOST_AT_ONCE).fill(Promise.resolve());

function inTurn(work) {
  const done = queues.shift().then(work);
  queues.push(done.catch(() => {}));
  return done;
}

/** The picture at `path`, or the file's name where the server has none. */
export function thumbnail(path, name) {
  const entry = fetched.get(path) ?? {};
  entry.ready ??= inTurn(async () => (entry.address = URL.createObjectURL(await (await request(path)).blob())));
  fetched.delete(path);
  fetched.set(path, entry);
  if (fetched.size > MOST_KEPT) {
    const [[oldest, { address }]] = fetched;
    URL.revokeObjectURL(address);
    fetched.delete(oldest);
  }
  const image = h("img", { alt: "", draggable: false, src: entry.address });
  const fail = () => (fetched.delete(path), image.replaceWith(nameplate(name)));
  if (!entry.address) entry.ready.then((address) => (image.src = address), fail);
  return image;
}

const nameplate = (name) => h("span.nameplate", {}, icon("photo"), h("small", {}, name.split(/[\\/]/).at(-1)));

export const picture = ({ id, source, pictured = true }) => (pictured ? thumbnail(`page/thumbnails/${id}`, source ?? id) : nameplate(source ?? id));

export const exampleContent = (example) =>
  state.kind === "text" ? h("span", {}, example.source ?? "(This sentence is not kept here)") : picture(example);

/** A photo that only this tab has, as a button that discards it. */
export function unsavedPhoto(target, file, afterwards = () => {}) {
  if (!previews.has(file)) previews.set(file, URL.createObjectURL(file));
  const discard = () => {
    target.unsaved = target.unsaved.filter((other) => other !== file);
    URL.revokeObjectURL(previews.get(file));
    announce();
    afterwards();
  };
  const image = h("img", { src: previews.get(file), alt: "" });
  return h("button.example", { "aria-label": "Discard this photo", onclick: discard }, image, h("b.mark", {}, icon("close")));
}
