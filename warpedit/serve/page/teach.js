// The column of classes.

import { get } from "./api.js";
import { Card, tools } from "./card.js";
import * as changes from "./changes.js";
import { dot, nameField, submitting, tidy } from "./dialogs.js";
import { button, count, fill, h, iconButton } from "./dom.js";
import { acceptDrops, classesOf, mayBePhoto } from "./files.js";
import { icon } from "./icons.js";
import { exampleContent } from "./pictures.js";
import { classOf, draft, hasUnsaved, noun, pin, refresh, session, state, subscribe, view } from "./state.js";
import { whileBusy } from "./status.js";
import { clearErrors, complain } from "./toasts.js";

const PAGE = 20;
const SEARCH_FROM = 8;

const look = (changed = {}) => (Object.assign(view, changed), refresh().catch((error) => complain(error.message)));
const showMore = (text, what) => button("plain", null, text, () => look({ [what]: view[what] + PAGE }));

/** `find` shows a class's matches in the library, if there is one. */
export function mountTeach(root, find) {
  const cards = new WeakMap();
  const tally = h("span.tally");
  const list = h("div.stack");
  const intro = h("div");
  const searching = { oninput: () => look({ search: tidy(search.value), count: PAGE, builtin_count: PAGE }) };
  const search = h("input", { type: "search", placeholder: "Find a class", "aria-label": "Find a class", ...searching });
  const field = nameField("Name of a new class", { required: true });
  const folders = state.kind === "text" ? ".txt files here, one for each class, or a table with a text and a label column" : "folders of photos here. Each becomes a class, under its own name";
  const creator = h(
    "div.creator",
    { hidden: state.read_only },
    intro,
    h("form.inline", submitting(create), field, h("button.primary", {}, icon("plus"), "Add class")),
    h("p.note.pointer", {}, `Or drop ${folders}.`),
  );
  const alarm = button("bare.small.alarm", "alert", "Mix-ups", () => mixups.firstChild.focus(), { hidden: true });
  const mixups = mixupList(alarm);
  const another = button("plain", "plus", "New class", () => field.focus());
  const more = showMore("Show more classes", "count");

  /** If a class has that name already, the draft turns into it. */
  async function create() {
    const name = tidy(field.value);
    if (!name) return;
    field.value = search.value = view.search = "";
    await reveal(state.cards.find(({ handle }) => handle === name) ?? draft(name));
  }

  async function reveal(target) {
    pin(target);
    cards.get(target)?.focus();
    await look();
    cards.get(target)?.focus();
  }

  function draw() {
    const shown = [...state.cards.filter((target) => target.matches || hasUnsaved(target)), ...state.drafts];
    for (const target of shown) {
      if (!cards.has(target)) cards.set(target, new Card(target, find));
      cards.get(target).update();
    }
    const { totals, found } = state;
    const nothing = view.search && !found.taught && !found.builtin && h("p.note", {}, "No class has that name.");
    const hasMore = state.cards.filter((target) => target.matches && target.examples).length < found.taught;
    fill(list, shown.map((target) => cards.get(target).element), hasMore && more, nothing);

    const taught = totals.classes - totals.builtin + state.drafts.length;
    tally.textContent = totals.examples ? `${count(totals.classes, "class", "classes")}, ${count(totals.examples, noun())}` : "";
    search.hidden = !search.value && totals.classes + state.drafts.length < SEARCH_FROM;
    const example = state.kind === "text" ? "refund request" : "mug";
    field.placeholder = taught ? "Name another class" : `Name a class, such as “${example}”`;
    another.hidden = state.read_only || taught < 3;
    const isFirst = !taught && !shown.length;
    creator.classList.toggle("first", isFirst);
    fill(intro, isFirst && welcome());
  }

  acceptDrops(creator, teachFolders);
  root.tabIndex = list.tabIndex = -1;
  const heading = h("div.heading", {}, h("h2", {}, "Classes"), tally, h("div.tools", {}, alarm, another));
  fill(root, heading, search, list, creator, mixups, rejectedList(), builtinList(reveal));
  subscribe(draw);
  draw();
}

function builtinList(reveal) {
  const opener = h("summary");
  const rows = h("div.rows", { tabIndex: -1 });
  const element = h("details.card.own", { ontoggle: draw }, opener, rows);
  const more = showMore("Show more", "builtin_count");

  function row(target) {
    const add = iconButton("plus", `Add ${noun()}s of it`, () => reveal(target));
    return h("div.row", {}, dot(target.id), h("span.grow", {}, target.name), !state.read_only && [add, tools(target)]);
  }

  function draw() {
    element.hidden = !state.totals.builtin;
    opener.textContent = `${count(state.totals.builtin, "built-in class", "built-in classes")}, which the model came with`;
    if (view.search) element.open = true;
    fill(rows, element.open && [state.builtin.map(row), state.builtin.length < state.found.builtin && more]);
  }

  subscribe(draw);
  draw();
  return element;
}

/** What the user has said no to, and the way to take that back. */
function rejectedList() {
  const opener = h("summary");
  const rows = h("div.rows", { tabIndex: -1 });
  const element = h("details.card.own.rejected", { ontoggle: draw }, opener, rows);
  const more = showMore("Show more", "rejected_count");

  function row(input) {
    const takeBack = button("plain.small", null, "Take back", () => changes.forget([input.id], "Took back a no"));
    const meaning = h("span.grow", {}, input.label === null ? "None of these" : `Not ${input.label}`);
    return h("div.row", {}, samples([input]), meaning, !state.read_only && takeBack);
  }

  function draw() {
    element.hidden = !state.totals.rejected;
    opener.textContent = `${count(state.totals.rejected, noun())} that you said no to`;
    fill(rows, element.open && [state.rejected.map(row), state.rejected.length < state.totals.rejected && more]);
  }

  subscribe(draw);
  draw();
  return element;
}

const samples = (examples) =>
  h(state.kind === "text" ? "div.sentences" : "div.samples", {}, examples.map((one) => h("div.example", { title: one.source }, exampleContent(one))));

function welcome() {
  const step = (symbol, title, text) => h("li", {}, h("i", {}, icon(symbol)), h("strong", {}, title), h("span", {}, text));
  const isText = state.kind === "text";
  return h(
    "div.welcome",
    {},
    h("h3", {}, isText ? "Teach it to sort your sentences" : "Teach it to recognise your things"),
    h("p", {}, "There is no training to wait for. Each change is learnt at once, saved, and can be undone."),
    h(
      "ol",
      {},
      step("grid", "Name a class", "One for each thing to tell apart."),
      step(isText ? "text" : "camera", `Give it five ${noun()}s`, isText ? "Type them, or paste a list." : "From files or the camera."),
      step("spark", "Try it", "Fix a wrong answer in a click."),
    ),
  );
}

/** They take the server longer than the classes do, so they are fetched apart. */
function mixupList(alarm) {
  const element = h("div");
  const advice = `Each ${noun()} was tested as if it were new. Add ${noun()}s that show the difference, or merge classes that are the same.`;
  let loaded = null;
  let most = PAGE;

  function row({ label, taken_for, count: times, of, examples }) {
    const name = ({ id, name }) => h("strong", {}, dot(id), name);
    const canMerge = !state.read_only && label.handle && taken_for.handle && !label.builtin;
    const title = `Merge ${label.name} into ${taken_for.name}`;
    const merge = button("plain", "merge", "Merge", () => changes.merge(classOf(label), classOf(taken_for)), { title });
    const text = h("span.grow", {}, name(label), " is taken for ", name(taken_for));
    return h("div.mixup", {}, h("div.row", {}, text, h("span.tally", {}, `${times} of ${of}`), canMerge && merge), samples(examples));
  }

  async function load() {
    const wanted = (loaded = `${session()} ${most}`);
    const reply = await get("page/mixups", { count: most }).catch(() => void (loaded = null)); // the banner reports a lost server
    if (wanted !== loaded) return;
    const more = reply.shown.length < reply.count && button("plain", null, "Show more mix-ups", () => ((most += PAGE), load()));
    const content = [h("h3", {}, icon("alert"), "Mix-ups"), h("p.note", {}, advice), reply.shown.map(row), more];
    alarm.hidden = !reply.count;
    fill(element, reply.count > 0 && h("section.card.mixups", { "aria-label": "Mix-ups", tabIndex: -1 }, content));
  }

  subscribe(() => loaded === `${session()} ${most}` || load());
  load();
  return element;
}

async function teachFolders(files) {
  clearErrors();
  if (state.kind === "image" && files.every((file) => file.type && mayBePhoto(file) && !file.name.includes("/"))) {
    return complain("Drop photos on their class, or drop folders here to make a class of each.");
  }
  changes.teachMany(await whileBusy(() => classesOf(files)));
}
