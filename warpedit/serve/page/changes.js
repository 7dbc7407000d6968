// Every change that the page makes. They take turns, and each ends in news with a way back, or in an error.

import { bodyOf, post } from "./api.js";
import { count } from "./dom.js";
import { noun, refresh, session, setDrafts, state } from "./state.js";
import { isBusy, whileBusy } from "./status.js";
import { complain, tell } from "./toasts.js";

export const USUAL_REJECT_RATE = 0.05;
const FORM_BYTES_PER_FILE = 1024;

let queue = Promise.resolve();

addEventListener("beforeunload", (event) => isBusy() && event.preventDefault());

/** Resolves to whether `work` succeeded. `work` resolves to the news. */
function change(work, wayBack = "Undo") {
  const turn = async () => {
    try {
      await refresh();
      const before = session();
      const news = await work();
      await refresh();
      const after = session();
      const back = () => (session() === after ? goBack(before) : complain("The model has changed since. Use History."));
      tell(news, after === before ? undefined : [wayBack, back]);
      return true;
    } catch (error) {
      complain(error.message);
      await refresh().catch(() => {}); // the banner reports a lost server
      return false;
    }
  };
  return whileBusy(() => (queue = queue.then(turn)));
}

const simply = (route, given, news) => change(() => post(route, given).then(() => news));

export const forget = (examples) => simply("forget", { examples }, `Deleted ${count(examples.length, noun())}`);
export const move = (examples, to) => simply("move", { examples, to }, `Moved ${count(examples.length, noun())} to ${to}`);
export const rename = (old, name) => simply("rename", { old, new: name }, `Renamed ${old} to ${name}`);
export const merge = (name, into) => simply("merge", { name, into }, `Merged ${name} into ${into}`);
export const remove = (name) => simply("remove", { name }, `Removed ${name}`);
export const calibrate = (rate, news) => simply("calibrate", { reject_rate: rate }, news);
export const goBack = (to) => simply("rollback", { session: to }, "Went back to an earlier version");

export const undo = () =>
  change(async () => {
    const step = lastStep();
    if (!step) return "There is nothing to undo";
    await post("rollback", { session: step.session - 1 });
    return `Undid: ${step.summary}`;
  }, "Redo");

/** The log entry that Undo would take back. An undo or a redo is no step of its own, so Undo walks on back. */
export function lastStep() {
  const steps = [null];
  let wasUndo = false;
  for (const entry of state.log.slice(1)) {
    const isUndo = entry.restores === steps.at(-1)?.session - 1;
    const isRedo = wasUndo && entry.restores === entry.session - 2;
    if (isUndo || isRedo) steps.push(steps[entry.restores]);
    else steps.push(isAutomatic(entry) ? steps.at(-1) : entry);
    wasUndo = isUndo;
  }
  const step = steps.at(-1);
  return step && !state.log[step.session - 1].pruned ? step : null;
}

/** Files or sentences for a class. With `correcting`, one that another class holds is moved here. */
export function teach(label, inputs, correcting = false) {
  setDrafts([...state.drafts, label]);
  return change(async () => {
    let [added, moved] = [0, 0];
    for (const part of withinLimits(inputs)) {
      const report = await post(correcting ? "add?move=true" : "add", bodyOf(part, label));
      added += report.examples.length;
      moved += report.moved ?? 0;
    }
    if (added) await switchUnknownOn();
    if (moved) return `Moved ${count(moved, noun())} to ${label}`;
    if (!added) return `${label} already has ${inputs.length === 1 ? `this ${noun()}` : `these ${noun()}s`}`;
    const repeats = inputs.length - added;
    return `Added ${count(added, noun())} to ${label}${repeats ? `, and skipped ${count(repeats, "repeat")}` : ""}`;
  });
}

function withinLimits(inputs) {
  const parts = [];
  let room = 0;
  for (const input of inputs) {
    const size = (input.size ?? 6 * input.length) + FORM_BYTES_PER_FILE;
    if (size > state.limits.bytes) {
      throw new Error(`${input.name ?? "A sentence"} is past the limit of ${state.limits.bytes / 1e6} MB. Nothing was added.`);
    }
    if (size > room || parts.at(-1).length === state.limits.inputs) {
      parts.push([]);
      room = state.limits.bytes;
    }
    parts.at(-1).push(input);
    room -= size;
  }
  return parts;
}

// A model that began empty gets "unknown" as soon as it has the examples for it. Any other may have clients
// that expect a label, so there it waits to be asked.
const awaitsUnknown = (entry) => state.log[0].classes === 0 && entry.action === "add" && entry.calibration === null;
const isAutomatic = (entry) => entry.action === "calibrate" && awaitsUnknown(state.log[entry.session - 1]);

async function switchUnknownOn() {
  await refresh();
  if (!awaitsUnknown(state.log.at(-1))) return;
  await post("calibrate", { reject_rate: USUAL_REJECT_RATE }).catch((error) => {
    if (error.status !== 400) throw error; // 400 means too few examples so far
  });
}
