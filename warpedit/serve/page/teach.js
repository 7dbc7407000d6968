// The column of classes.

import { Card, tools } from "./card.js";
import * as changes from "./changes.js";
import { dot, nameField, submitting, tidy } from "./dialogs.js";
import { button, count, fill, h } from "./dom.js";
import { acceptDrops, inputsOf } from "./files.js";
import { icon } from "./icons.js";
import { classNamed, isTaught, noun, setDrafts, state, subscribe } from "./state.js";
import { complain } from "./toasts.js";

const PAGE = 20;
const SEARCH_FROM = 8;

export function mountTeach(root) {
  const cards = new Map();
  const named = new Set(); // classes made on this visit stay in view, however long the list
  let most = PAGE;
  const [tally, mixups, list, builtin, intro] = ["span.tally", "div", "div.stack", "div", "div"].map((tag) => h(tag));
  const search = h("input", { type: "search", placeholder: "Find a class", "aria-label": "Find a class", oninput: draw });
  const field = nameField("Name of a new class", { required: true });
  const folders = state.kind === "text" ? ".txt files" : "folders of photos";
  const creator = h(
    "div.creator",
    { hidden: state.read_only },
    intro,
    h("form.inline", submitting(create), field, h("button.primary", {}, icon("plus"), "Add class")),
    h("p.note.pointer", {}, `Or drop ${folders} here. Each becomes a class, under its own name.`),
  );
  const alarm = button("bare.small.alarm", "alert", "Mix-ups", () => mixups.firstChild.focus());
  const another = button("plain", "plus", "New class", () => field.focus());
  const more = button("plain", null, "Show more classes", () => ((most += PAGE), draw()));
  const opener = h("summary");
  const rows = h("div.rows", { tabIndex: -1 });
  const own = h("details.card.own", { ontoggle: draw }, opener, rows);

  function create() {
    const name = tidy(field.value);
    if (!name) return;
    if (classNamed(name)?.examples === 0) return complain(`${name} is one of the model's own classes. Choose another name.`);
    field.value = search.value = "";
    named.add(name);
    setDrafts([...state.drafts, name]);
    cards.get(name).focus();
  }

  function draw() {
    const matches = ({ name }) => name.toLowerCase().includes(tidy(search.value).toLowerCase());
    const taught = [...state.classes.filter(isTaught), ...state.drafts.map((name) => ({ name }))];
    const inherited = state.classes.filter((entry) => !isTaught(entry));
    const found = taught.filter(matches);
    const shown = found.filter(({ id, name }, at) => at < most || id === undefined || named.has(name));
    const names = new Set(taught.map(({ name }) => name));
    [...cards.keys()].filter((name) => !names.has(name)).forEach((name) => cards.delete(name));
    for (const entry of shown) {
      if (!cards.has(entry.name)) cards.set(entry.name, new Card(entry.name));
      cards.get(entry.name).update(entry);
    }
    const nothing = search.value && !found.length && !inherited.some(matches) && h("p.note", {}, "No class has that name.");
    fill(list, shown.map(({ name }) => cards.get(name).element), shown.length < found.length && more, nothing);

    const examples = state.classes.reduce((sum, entry) => sum + entry.examples, 0);
    tally.textContent = examples ? `${count(state.classes.length, "class", "classes")}, ${count(examples, noun())}` : "";
    search.hidden = !search.value && taught.length + inherited.length < SEARCH_FROM;
    const example = state.kind === "text" ? "refund request" : "mug";
    field.placeholder = taught.length ? "Name another class" : `Name a class, such as “${example}”`;
    another.hidden = state.read_only || taught.length < 3;
    alarm.hidden = !state.confusions.length;
    creator.classList.toggle("first", !taught.length);
    fill(intro, !taught.length && welcome());
    fill(mixups, state.confusions.length > 0 && confusions());

    opener.textContent = `${count(inherited.length, "class", "classes")} that the model came with`;
    if (search.value) own.open = true;
    const listed = own.open ? inherited.filter(matches) : [];
    const row = (entry) => h("div.row", {}, dot(entry.id), h("span.grow", {}, entry.name), !state.read_only && tools(entry));
    fill(rows, listed.slice(0, PAGE).map(row), listed.length > PAGE && h("p.note", {}, "Use “Find a class” to see the others."));
    fill(builtin, inherited.length > 0 && own);
  }

  acceptDrops(creator, teachFolders);
  root.tabIndex = list.tabIndex = -1;
  fill(root, h("div.heading", {}, h("h2", {}, "Classes"), tally, h("div.tools", {}, alarm, another)), search, list, creator, mixups, builtin);
  subscribe(draw);
  draw();
}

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

function confusions() {
  const name = (label) => h("strong", {}, dot(classNamed(label)?.id), label);
  const row = ({ label, taken_for, count: times, of }) => {
    const canMerge = !state.read_only && classNamed(taken_for)?.examples > 0;
    const merge = button("plain", "merge", "Merge", () => changes.merge(label, taken_for), { title: `Merge ${label} into ${taken_for}` });
    const text = h("span.grow", {}, name(label), " is taken for ", name(taken_for));
    return h("div.row", {}, text, h("span.tally", {}, `${times} of ${of}`), canMerge && merge);
  };
  const advice = `Each ${noun()} was tested as if it were new. Add ${noun()}s that show the difference, or merge classes that are the same.`;
  return h("section.card.mixups", { "aria-label": "Mix-ups", tabIndex: -1 }, h("h3", {}, icon("alert"), "Mix-ups"), h("p.note", {}, advice), state.confusions.map(row));
}

/** Each folder, or each text file, is a class. One folder that only holds folders stands for those. */
async function teachFolders(found) {
  const isWrapped = found.every(({ folders }) => folders.length > 1 && folders[0] === found[0].folders[0]);
  const groups = new Map();
  for (const { folders, file } of found) {
    const name = state.kind === "text" ? file.name.replace(/\.[^.]*$/, "") : folders[Number(isWrapped)];
    if (name === undefined) return complain("Drop photos on their class, or drop folders here to make a class of each.");
    groups.set(tidy(name), [...(groups.get(tidy(name)) ?? []), file]);
  }
  for (const name of [...groups.keys()].sort()) {
    const inputs = await inputsOf(groups.get(name));
    if (inputs.length) changes.teach(name, inputs);
  }
}
