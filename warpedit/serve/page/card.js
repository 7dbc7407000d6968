// One class: its examples, the ways to give it more, and what can be done to it.

import { capture } from "./capture.js";
import * as changes from "./changes.js";
import { askName, confirm, dot, pickClass, submitting } from "./dialogs.js";
import { button, count, fill, h, hue, iconButton } from "./dom.js";
import { EXAMPLES, acceptDrops, chooseFiles, inputsOf, lines } from "./files.js";
import { icon } from "./icons.js";
import { exampleContent, unsavedPhoto } from "./pictures.js";
import { announce, noun, refresh, state, view } from "./state.js";
import { complain } from "./toasts.js";

const ENOUGH = 5;
const MORE = 100;

export class Card {
  #class;
  #find;
  #drawn;
  #selected = new Set();
  #header = h("header");
  #examples = h(state.kind === "text" ? "div.sentences" : "div.photos");
  #unsaved = h("div.unsaved");
  #footer = h("footer");
  #field; // for sentences
  #adders = state.kind === "text" ? this.#typing() : this.#choosing();

  constructor(target, find) {
    this.#find = find;
    this.#class = target;
    this.element = h("article.card.class", { tabIndex: -1 }, this.#header, this.#examples, this.#unsaved, this.#footer);
    if (state.read_only) return;
    const receive = ({ from, ids }) => from !== target.id && changes.move(ids, target);
    acceptDrops(this.element, (files) => this.#teachFiles(files), receive);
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

  update() {
    if (this.#field) this.#syncField();
    const { id, name, builtin, examples, listed, shown, learning, unsaved } = this.#class;
    this.#selected = new Set(shown.map((one) => one.id).filter((one) => this.#selected.has(one)));
    const looks = JSON.stringify([id, name, examples, listed, shown, learning, unsaved.length, [...this.#selected]]);
    if (looks === this.#drawn) return;
    this.#drawn = looks;
    this.element.setAttribute("aria-label", name);
    this.#field?.setAttribute("aria-label", `Sentences for ${name}`);
    this.element.style.setProperty("--hue", hue(id ?? 0));
    const tally = h("span.tally", {}, learning ? `Learning ${count(learning, noun())}…` : count(examples, noun()));
    const badge = builtin && h("span.badge", {}, "Built-in");
    fill(this.#header, dot(id), h("h3", {}, name), badge, tally, !state.read_only && tools(this.#class));
    fill(this.#examples, this.#more(), shown.map((one) => this.#example(one)), this.#waiting());
    fill(this.#unsaved, unsaved.length > 0 && this.#unsavedPhotos());
    const finder = this.#find && examples > 0 && button("plain", "search", "Find more", () => this.#find(this.#class));
    this.#footer.classList.toggle("selecting", this.#selected.size > 0);
    fill(this.#footer, !state.read_only && (this.#selected.size ? this.#selection() : [this.#adders, finder, this.#advice()]));
  }

  /** Sentences that were not saved go back into the field. */
  #syncField() {
    const target = this.#class;
    target.typed = [...target.unsaved.splice(0), target.typed].filter(Boolean).join("\n");
    if (this.#field.value !== target.typed) this.#field.value = target.typed;
  }

  #unsavedPhotos() {
    const target = this.#class;
    const photos = count(target.unsaved.length, "photo");
    const discard = async () => {
      if (!(await confirm(`Discard ${photos}?`, "Undo cannot bring back photos that were never saved.", "Discard"))) return;
      target.unsaved = [];
      announce();
    };
    return [
      h("div.strip", { tabIndex: -1 }, target.unsaved.slice(-MORE).map((file) => unsavedPhoto(target, file))),
      h("strong", {}, `${photos} not saved yet`),
      button("plain.danger", null, "Discard", discard),
      button("primary", null, "Save", () => changes.teach(target, target.unsaved.splice(0))),
    ];
  }

  #example(example) {
    const { id, source } = example;
    const content = exampleContent(example);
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
        dataTransfer.setData(EXAMPLES, JSON.stringify({ from: this.#class.id, ids: chosen ? [...this.#selected] : [id] })),
    };
    return h("button.example", properties, content, h("b.mark", {}, icon("check")));
  }

  #more() {
    const { id, examples, listed, shown } = this.#class;
    const open = () => (view.opened.set(id, shown.length + MORE), refresh().catch((error) => complain(error.message)));
    if (listed > shown.length) return button("more", null, `${listed - shown.length} more`, open);
    return examples > listed && h("p.note.whole", {}, `${count(examples - listed, noun())} cannot be shown or changed one by one.`);
  }

  #waiting() {
    const { builtin, examples, learning, unsaved } = this.#class;
    if (learning) return Array.from({ length: Math.min(learning, ENOUGH) }, () => h("div.example.waiting"));
    if (examples || unsaved.length) return null;
    if (builtin) return h("p.note.whole", {}, `The model came with this class. Your ${noun()}s of it will add to what it knows.`);
    return state.kind === "image" && h("p.dropzone.whole", { onclick: () => this.#choose() }, icon("photo"), "Add about five photos of it");
  }

  #advice() {
    const { builtin, examples, listed } = this.#class;
    if (!examples) return state.kind === "image" && h("span.note.pointer", {}, "or drop them on this card");
    if (examples < ENOUGH && !builtin) return h("span.note", {}, `${ENOUGH - examples} more would help`);
    return listed > 0 && h("span.note.once", {}, `Select a ${noun()} to move or delete it`);
  }

  #select(ids) {
    this.#selected = new Set(ids);
    this.update();
  }

  #selection() {
    const ids = [...this.#selected];
    const move = async () => {
      const to = await pickClass(`Move ${count(ids.length, noun())} to`, { except: this.#class });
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
      button("plain", "camera", "Camera", () => this.#capture()),
    ];
  }

  #typing() {
    const send = () => {
      const typed = lines(this.#class.typed);
      this.#class.typed = this.#field.value = "";
      changes.teach(this.#class, typed);
    };
    this.#field = h("textarea", {
      rows: 1,
      placeholder: "Type a sentence, or paste a list",
      oninput: () => (this.#class.typed = this.#field.value),
      onkeydown: (event) => {
        if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
        event.preventDefault();
        send();
      },
    });
    return h("form.inline", submitting(send), this.#field, h("button.plain", {}, icon("plus"), "Add"));
  }

  async #choose() {
    this.#teachFiles(await chooseFiles());
  }

  async #capture() {
    const chosen = await capture(this.#class);
    if (!chosen) return;
    const { inputs, notes } = await inputsOf(chosen);
    changes.teach(this.#class, [...this.#class.unsaved.splice(0), ...inputs], { notes });
  }

  async #teachFiles(files) {
    try {
      const { inputs, ...remarks } = await inputsOf(files);
      changes.teach(this.#class, inputs, remarks);
    } catch (error) {
      complain(error.message);
    }
  }
}

/** Rename, merge and remove, as far as they apply to this class. */
export function tools(target) {
  const rename = async () => {
    const name = await askName(target.name);
    if (name) changes.rename(target, name);
  };
  const merge = async () => {
    const note = `The class you choose takes every ${noun()} of this one, and keeps its own name.`;
    const into = await pickClass(`Merge ${target.name} into`, { except: target, orNew: false, note });
    if (into) changes.merge(target, into);
  };
  return h(
    "div.tools",
    {},
    iconButton("pencil", "Rename", rename),
    target.examples > 0 && !target.builtin && iconButton("merge", "Merge into another class", merge),
    iconButton("trash", "Remove this class", () => changes.remove(target)),
  );
}
