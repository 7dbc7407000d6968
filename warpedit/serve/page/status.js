// The header's status, and the watch on the server: its progress, and changes made elsewhere.

import { UNREACHABLE, get, plainly } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { refresh, session, state } from "./state.js";
import { clearErrors } from "./toasts.js";

const IDLE_MS = 2000;
const BUSY_MS = 400;

let pending = 0;
let health = { change: null, problem: null };
let lost = null;
let timer;

export const isBusy = () => pending > 0;

export async function whileBusy(work) {
  pending += 1;
  draw();
  watchIn(BUSY_MS);
  try {
    return await work();
  } finally {
    pending -= 1;
    health.change = null;
    draw();
  }
}

export async function watch() {
  if (!document.hidden) {
    try {
      health = await get("health");
      if ((lost || health.session !== session()) && !pending) await refresh();
      if (lost) clearErrors(UNREACHABLE);
      lost = null;
    } catch (error) {
      lost = error.status === 403 ? "The server asks for another token. Reload the page." : error.message;
    }
    draw();
  }
  watchIn(pending || health.change ? BUSY_MS : IDLE_MS);
}

function watchIn(delay) {
  clearTimeout(timer);
  timer = setTimeout(watch, delay);
}

function draw() {
  const [status, bar, banner] = ["status", "progress", "banner"].map(byId);
  const busy = !lost && (pending > 0 || health.change !== null);
  const { task, done, total } = health.change ?? {};
  const working = total && done < total ? `${task} ${done}/${total}` : "Learning…";
  const text = lost ? "Offline" : busy ? working : state.read_only ? "Read-only" : "Saved";
  if (status.textContent !== text) {
    fill(status, busy ? h("i.spinner") : icon(lost ? "alert" : "check"), h("span", {}, text));
  }
  bar.hidden = !busy;
  if (total) bar.value = done / total;
  else bar.removeAttribute("value");
  const trouble = lost ?? (health.problem && `The workspace cannot be read, so nothing can be changed. ${plainly(health.problem)}`);
  banner.hidden = !trouble;
  if (trouble && banner.textContent !== trouble) banner.textContent = trouble;
}
