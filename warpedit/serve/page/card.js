// One class: its examples, the ways to give it more, and what can be done to it.

import { capture } from "./capture.js";
import * as changes from "./changes.js";
import { askName, dot, pickClass, submitting } from "./dialogs.js";
import { button, count, fill, h, hue, iconButton } from "./dom.js";
import { EXAMPLES, acceptDrops, chooseFiles, inputsOf, lines } from "./files.js";
import { icon } from "./icons.js";
import { picture } from "./pictures.js";
import { handle, noun, refresh, setDrafts, state } from "./state.js";
import { complain } from "./toasts.js";

const ENOUGH = 5;

export class Card {
  #entry; // a draft has only a name
  #drawn;
  #selected = new Set();
  #learning = 0;
  #header = h("header");
  #examples = h(state.kind === "text" ? "div.sentences" : "div.photos");
  #footer = h("footer");
  #adders = state.kind === "text" ? this.#typing() : this.#choosing();

  constructor(name) {
    this.name = name;
    this.element = h("article.card.class", { "aria-label": name, tabIndex: -1 }, this.#header, this.#examples, this.#footer);
    if (state.read_only) return;
    const receive = ({ from, ids }) => from !== name && changes.move(ids, name);
    acceptDrops(this.element, (found) => this.#teachFiles(found.map(({ file }) => file)), receive);
    this.element.onpaste = ({ clipboardData: { files } }) => void (files.length && this.#teachFiles([...files]));
    this.#examples.onkeydown = ({ key }) => {
      if (key === "Escape") this.#select([]);
      if (["Delete", "Backspace"].includes(key) && this.#selected.size) changes.forget([...this.#selected]);
    };
  }

  focus() {
    this.#footer.querySelector("textarea, button")?.focus();
    this.element.scrollIntoView({ block: "nearest" });
  }

  update(entry = this.#entry) {
    const { id, examples = 0, shown = [] } = (this.#entry = entry);
    this.#selected = new Set(shown.map((one) => one.id).filter((one) => this.#selected.has(one)));
    const pictured = shown.map((one) => state.thumbnails.has(one.id));
    const looks = JSON.stringify([entry, pictured, [...this.#selected], this.#learning]);
    if (looks === this.#drawn) return;
    this.#drawn = looks;
    this.element.style.setProperty("--hue", hue(id ?? 0));
    const tally = this.#learning ? `Learning ${count(this.#learning, noun())}…` : count(examples, noun());
    fill(this.#header, dot(id), h("h3", {}, this.name), h("span.tally", {}, tally), !state.read_only && tools(entry));
    fill(this.#examples, this.#more(), shown.map((one) => this.#example(one)), this.#waiting());
    this.#footer.classList.toggle("selecting", this.#selected.size > 0);
    fill(this.#footer, !state.read_only && (this.#selected.size ? this.#selection() : [this.#adders, this.#advice()]));
  }

  #example(example) {
    const { id, source } = example;
    const content = state.kind === "text" ? h("span", {}, source ?? "(This sentence is not kept here)") : picture(example);
    if (state.read_only) return h("div.example", { title: source }, content);
    const chosen = this.#selected.has(id);
    const properties = {
      "data-key": id,
      "aria-pressed": chosen,
      "aria-label": source ?? id,
      title: state.kind === "text" ? null : source,
      draggable: true,
      onclick: () => this.#select(chosen ? [...this.#selected].filter((other) => other !== id) : [...this.#selected, id]),
      ondragstart: ({ dataTransfer }) =>
        dataTransfer.setData(EXAMPLES, JSON.stringify({ from: this.name, ids: chosen ? [...this.#selected] : [id] })),
    };
    return h("button.example", properties, content, h("b.mark", {}, icon("check")));
  }

  #more() {
    const { id, examples = 0, listed = 0, shown = [] } = this.#entry;
    const open = () => (state.opened.add(id), refresh().catch((error) => complain(error.message)));
    if (listed > shown.length) return button("more", null, `${listed - shown.length} more`, open);
    return examples > listed && h("p.note.whole", {}, `${count(examples - listed, noun())} cannot be shown or changed one by one.`);
  }

  #waiting() {
    if (this.#learning) return Array.from({ length: Math.min(this.#learning, ENOUGH) }, () => h("div.example.waiting"));
    const isEmpty = !this.#entry.examples && state.kind === "image";
    return isEmpty && h("p.dropzone.whole", { onclick: () => this.#choose() }, icon("photo"), "Add about five photos of it");
  }

  #advice() {
    const { examples, listed } = this.#entry;
    if (examples < ENOUGH) return h("span.note", {}, `${ENOUGH - examples} more would help`);
    if (!examples) return state.kind === "image" && h("span.note.pointer", {}, "or drop them on this card");
    return listed > 0 && h("span.note.once", {}, `Select a ${noun()} to move or delete it`);
  }

  #select(ids) {
    this.#selected = new Set(ids);
    this.update();
  }

  #selection() {
    const ids = [...this.#selected];
    const move = async () => {
      const to = await pickClass(`Move ${count(ids.length, noun())} to`, { except: this.name });
      if (to) changes.move(ids, to);
    };
    return [
      h("strong", {}, `${ids.length} selected`),
      button("plain", "move", "Move", move),
      button("plain.danger", "trash", "Delete", () => changes.forget(ids)),
      iconButton("close", "Clear the selection", () => this.#select([])),
    ];
  }

  #choosing() {
    return [
      button("plain", "photo", "Add photos", () => this.#choose()),
      button("plain", "camera", "Camera", async () => this.#teach(await capture(this.name))),
    ];
  }

  #typing() {
    const send = async () => {
      const typed = field.value;
      field.value = "";
      if (!(await this.#teach(lines(typed)))) field.value = [typed, field.value].filter(Boolean).join("\n");
    };
    const field = h("textarea", {
      rows: 1,
      placeholder: "Type a sentence, or paste a list",
      "aria-label": `Sentences for ${this.name}`,
      onkeydown: (event) => {
        if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
        event.preventDefault();
        send();
      },
    });
    return h("form.inline", submitting(send), field, h("button.plain", {}, icon("plus"), "Add"));
  }

  async #choose() {
    this.#teachFiles(await chooseFiles());
  }

  async #teachFiles(files) {
    this.#teach(await inputsOf(files));
  }

  async #teach(inputs) {
    if (!inputs.length) return true;
    this.#learning += inputs.length;
    const learnt = await changes.teach(this.name, inputs);
    this.#learning -= inputs.length;
    this.update();
    return learnt;
  }
}

/** Rename, merge and remove, as far as they apply to this class. */
export function tools(entry) {
  const { name } = entry;
  const isDraft = entry.id === undefined;
  const rename = async () => {
    const wanted = await askName(name);
    if (wanted && isDraft) setDrafts(state.drafts.map((draft) => (draft === name ? wanted : draft)));
    else if (wanted) changes.rename(handle(entry), wanted);
  };
  const merge = async () => {
    const note = `The class you choose takes every ${noun()} of this one, and keeps its own name.`;
    const into = await pickClass(`Merge ${name} into`, { except: name, orNew: false, note });
    if (into) changes.merge(name, into);
  };
  const remove = () => (isDraft ? setDrafts(state.drafts.filter((draft) => draft !== name)) : changes.remove(handle(entry)));
  return h(
    "div.tools",
    {},
    iconButton("pencil", "Rename", rename),
    entry.examples > 0 && iconButton("merge", "Merge into another class", merge),
    iconButton("trash", "Remove this class", remove),
  );
}
