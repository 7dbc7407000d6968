// Every change that the page makes. They take turns, and each ends in news with a way back, or in an error.
//
// Each request names the session that the page is showing, and the server refuses it if another tab or a command has
// made a newer one. A change that can harm nobody's work is then sent again. Any other is left to the user.

import { get, pageForm, plainly, post } from "./api.js";
import { confirm } from "./dialogs.js";
import { count } from "./dom.js";
import { isText, withinLimits } from "./files.js";
import { announce, demote, dropDraft, hasUnsaved, isDraft, noun, pin, promote, refresh, session, state } from "./state.js";
import { isBusy, whileBusy } from "./status.js";
import { clearErrors, complain, listing, tell } from "./toasts.js";

const CONFLICT = 409;
const MOST_ATTEMPTS = 5;
const CHANGED_ELSEWHERE = "Another tab or a command has changed the model, so nothing was done. Look at what is new, and try again.";
const NOT_OURS = "Another tab or a command has changed the model since, and Undo would take that back too. Use History to go back.";

let queue = Promise.resolve();
let interruptions = 0; // how often a request has found a session that the page had not seen

addEventListener("beforeunload", (event) => isBusy() && event.preventDefault());

// What Undo can take back: this tab's changes since anyone else's. `steps` holds {before, news}, and `head` is the last
// session that this tab made. It lasts through a reload.
const trailKey = () => `warpedit-undo-${state.created}`;
const trail = () => JSON.parse(sessionStorage.getItem(trailKey())) ?? { head: null, steps: [] };
const setTrail = (head, steps) => sessionStorage.setItem(trailKey(), JSON.stringify({ head, steps }));

export const lastStep = () => trail().steps.at(-1);

/**
 * Runs `work` in its turn, and resolves to whether it succeeded. `work` resolves to the news. It is given
 * `send(route, body)`, whose `body` is a function, called again for each attempt. A `cautious` change has one attempt.
 */
export function change(work, { cautious = false } = {}) {
  const seen = interruptions;
  if (!isBusy()) clearErrors();
  return inTurn(async () => {
    if (cautious && seen !== interruptions) throw new Error(CHANGED_ELSEWHERE);
    let step = null; // all of this change's requests, or those since someone else's came between
    const send = async (route, body) => {
      const { before, reply } = await attempt(route, body, cautious ? 1 : MOST_ATTEMPTS);
      if ((reply.session ?? before) === before) return reply;
      const { head, steps } = trail();
      const isUnbroken = head === before;
      const earlier = isUnbroken ? steps.slice(0, step ? -1 : undefined) : [];
      step = isUnbroken && step ? step : { before, news: "the last change" };
      setTrail(reply.session, [...earlier, step]);
      state.session = reply.session;
      return reply;
    };
    const news = await work(send);
    const { head, steps } = trail();
    if (step) setTrail(head, steps.with(-1, { ...step, news }));
    await refresh();
    if (news) tell(news, step ? ["Undo", () => undo(step)] : undefined);
  });
}

function inTurn(work) {
  const turn = async () => {
    try {
      await work();
      return true;
    } catch (error) {
      complain(error.status === CONFLICT ? CHANGED_ELSEWHERE : error.message);
      await refresh().catch(() => {}); // the banner reports a lost server
      return false;
    }
  };
  return whileBusy(() => (queue = queue.then(turn)));
}

async function attempt(route, body, attempts) {
  const before = session();
  try {
    return { before, reply: await post(`${route}?expected_session=${before}`, await body()) };
  } catch (error) {
    if (error.status === CONFLICT) interruptions += 1;
    if (error.status !== CONFLICT || attempts === 1) throw error;
    await refresh();
    return attempt(route, body, attempts - 1);
  }
}

/** Takes back this tab's last change. With `only`, it must be that one. */
export function undo(only) {
  if (!isBusy()) clearErrors();
  return inTurn(async () => {
    const { head, steps } = trail();
    const step = steps.at(-1);
    if (!step) return tell("There is nothing to undo");
    if (only && only.before !== step.before) throw new Error("There have been changes since. Undo those first, or use History.");
    const reply = await post(`rollback?expected_session=${head}`, { session: step.before }).catch((error) => {
      throw error.status === CONFLICT ? new Error(NOT_OURS) : error;
    });
    setTrail(reply.session, steps.slice(0, -1));
    await refresh();
    const redo = async (send) => {
      if (session() !== reply.session) throw new Error("There have been changes since. Use History.");
      await send("rollback", () => ({ session: head }));
      return step.news;
    };
    tell(`Undid: ${step.news}`, ["Redo", () => change(redo, { cautious: true })]);
  });
}

/** What names a class to the server now. Another tab may have renamed it. */
export async function handleOf(target) {
  if (isDraft(target)) return target.name;
  const { name, handle } = await get(`page/classes/${target.id}`).catch((error) => {
    throw error.status === 404 ? new Error(`${target.name} has been removed, so nothing was done.`) : error;
  });
  target.name = name;
  return handle;
}

/** A name for a new class must be free, or the change would go to the class that has it. */
async function refuseIfTaken(name, target) {
  const { named, is_free } = await get("page/classes", { search: name });
  const others = named.filter(({ id }) => id !== target.id);
  const isTaken = !is_free && (others.length > 0 || !named.length);
  if (isTaken && others.every(({ builtin }) => builtin)) throw new Error(`“${name}” is the name of a built-in class. Choose another name.`);
  if (isTaken || state.drafts.some((one) => one.name === name && one !== target)) {
    throw new Error(`There is already a class called ${name}. Choose another name, or merge the two.`);
  }
}

/** Classes that lost their last example stay as drafts. Returns the end of the news. */
export function keepEmptied(names) {
  const emptied = state.cards.filter(({ name }) => names.includes(name));
  emptied.forEach(demote);
  return names.length ? `. ${names.join(", ")} has no ${noun()}s left${emptied.length ? ", and stays as a draft" : ""}` : "";
}

export const forget = (examples, news = `Deleted ${count(examples.length, noun())}`) =>
  change(async (send) => {
    const removed = [];
    for (const part of withinLimits(examples)) removed.push(...(await send("forget", () => ({ examples: part }))).removed);
    return news + keepEmptied(removed);
  });

export const move = (examples, target) =>
  change(async (send) => {
    const removed = [];
    for (const part of withinLimits(examples)) {
      const body = async () => {
        if (isDraft(target)) await refuseIfTaken(target.name, target);
        return { examples: part, to: await handleOf(target) };
      };
      removed.push(...(await send("move", body)).removed);
      pin(target);
      if (examples.length > part.length) await refresh();
    }
    return `Moved ${count(examples.length, noun())} to ${target.name}${keepEmptied(removed)}`;
  });

export const rename = (target, name) =>
  change(async (send) => {
    const old = target.name;
    await refuseIfTaken(name, target);
    if (isDraft(target)) return void (target.name = name);
    await send("rename", async () => ({ old: await handleOf(target), new: name }));
    return `Renamed ${old} to ${name}`;
  });

export function merge(target, into) {
  const work = async (send) => {
    await send("merge", async () => ({ name: await handleOf(target), into: await handleOf(into) }));
    pin(into);
    return `Merged ${target.name} into ${into.name}`;
  };
  return change(work, { cautious: true });
}

export async function remove(target) {
  const question = `It has ${noun()}s that are not saved, and Undo cannot bring those back.`;
  if (hasUnsaved(target) && !(await confirm(`Remove ${target.name}?`, question, "Remove"))) return false;
  Object.assign(target, { unsaved: [], typed: "" });
  const work = async (send) => {
    if (isDraft(target)) return hasUnsaved(target) ? void complain(`${target.name} was not removed. ${question}`) : dropDraft(target);
    await send("remove", async () => ({ name: await handleOf(target) }));
    return `Removed ${target.name}`;
  };
  return change(work, { cautious: true });
}

export const calibrate = (rate, level) =>
  change(async (send) => (await send("calibrate", () => ({ reject_rate: rate })), `Set “unknown” to ${level}`));

export const goBack = ({ session, text }) =>
  change(async (send) => (await send("rollback", () => ({ session })), `Went back to: ${text.replace(/^Went back to: /, "")}`), { cautious: true });

/**
 * Files or sentences for a class. Those that the server does not get stay with the class, as unsaved.
 * `notes` name files that were left out already. With `move`, an input that another class holds is moved here.
 */
export async function teach(target, inputs, { notes = [], warnings = [], move = false } = {}) {
  if (!inputs.length) return reportSkips(notes, warnings);
  pin(target);
  target.learning += inputs.length;
  announce();
  return change(async (send) => {
    const tally = newTally(notes, warnings);
    let left = inputs;
    try {
      for (const part of withinLimits(inputs)) {
        const body = async () => {
          const handle = await handleOf(target);
          return teachingForm(part, part.map(() => handle), { move, top_up: !isDraft(target) });
        };
        const reply = await send("page/teach", body);
        if (isDraft(target) && Object.hasOwn(reply.ids, target.name)) promote(target, reply.ids[target.name]);
        addUp(tally, part, reply);
        target.unsaved.push(...reply.refused.map(({ place }) => part[place]).filter(existsOnlyHere));
        left = left.slice(part.length);
      }
    } finally {
      target.unsaved = [...target.unsaved, ...left];
      target.learning -= inputs.length;
      announce();
      reportSkips(tally.notes, tally.warnings);
    }
    return newsOf(tally, target.name);
  });
}

/** Several classes at once, from a drop. `labelled` holds {label, input}. */
export function teachMany({ labelled, notes, warnings }) {
  if (!labelled.length) return reportSkips(notes, warnings);
  return change(async (send) => {
    const tally = newTally(notes, warnings);
    let first = 0;
    try {
      for (const part of withinLimits(labelled.map(({ input }) => input))) {
        const labels = labelled.slice(first, first + part.length).map(({ label }) => label);
        const reply = await send("page/teach", () => teachingForm(part, labels));
        Object.values(reply.ids).forEach((id) => pin({ id }));
        addUp(tally, part, reply);
        first += part.length;
      }
    } finally {
      reportSkips(tally.notes, tally.warnings);
    }
    const names = [...new Set(labelled.map(({ label }) => label))].filter((name) => tally.classes.has(name));
    return newsOf(tally, names.length > 3 ? count(names.length, "class", "classes") : new Intl.ListFormat("en").format(names));
  });
}

/** An input that belongs to none of the classes. */
export const reject = (input) =>
  change(async (send) => {
    const { refused, removed } = await send("page/reject", () => teachingForm([input], []));
    if (refused.length) throw new Error(`That ${noun()} cannot be used: ${refused[0].reason}`);
    return `Learnt that this ${noun()} is none of these${keepEmptied(removed)}`;
  });

/** Rows of the library that are, or are not, of a class. */
export function answer(target, scan, rows, isYes) {
  target.answering += 1;
  return change(async (send) => {
    const body = async () => ({ scan, rows, label: await handleOf(target), is_yes: isYes });
    const reply = await send("page/library/answer", body).finally(() => (target.answering -= 1));
    reportSkips(reply.refused.map(({ input, reason }) => `${input}: ${reason}`));
    const answered = count(rows.length - reply.refused.length, noun());
    const moved = reply.moved ? `, with ${reply.moved} from another class` : "";
    return (isYes ? `Added ${answered} to ${target.name}${moved}` : `Said no to ${answered} for ${target.name}`) + keepEmptied(reply.removed);
  });
}

const existsOnlyHere = (input) => isText(input) || input.isShot;
const newTally = (notes, warnings) => ({ added: 0, moved: 0, repeats: 0, removed: [], classes: new Set(), notes: [...notes], warnings: [...warnings] });

function teachingForm(inputs, labels, options = {}) {
  return pageForm({ labels, texts: inputs.filter(isText), ...options }, inputs.filter((input) => !isText(input)));
}

function addUp(tally, part, { added, moved, refused, removed, ids, warnings }) {
  const nameOf = (input) => (isText(input) ? `“${input.slice(0, 80)}”` : input.name);
  tally.added += added;
  tally.moved += moved;
  tally.repeats += part.length - added - moved - refused.length;
  tally.warnings.push(...warnings.map(plainly));
  tally.removed.push(...removed);
  tally.notes.push(...refused.map(({ place, reason }) => `${nameOf(part[place])}: ${reason}`));
  Object.keys(ids).forEach((name) => tally.classes.add(name));
}

function newsOf({ added, moved, repeats, removed }, where) {
  if (moved) return `Moved ${count(moved, noun())} to ${where}${keepEmptied(removed)}`;
  if (added) return `Added ${count(added, noun())} to ${where}${repeats ? `, and skipped ${count(repeats, "repeat")}` : ""}`;
  return repeats ? `${where} already has ${repeats === 1 ? `this ${noun()}` : `these ${noun()}s`}` : null;
}

function reportSkips(notes, warnings = []) {
  if (warnings.length) complain([...new Set(warnings)].join("\n"));
  if (notes.length) complain(listing("Left out:", notes));
}
