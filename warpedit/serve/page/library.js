// The library: one class's best matches as a grid, to confirm or reject many at once.

import { get, post } from "./api.js";
import * as changes from "./changes.js";
import { dot, pickClass, problem } from "./dialogs.js";
import { button, count, fill, h, iconButton, percent } from "./dom.js";
import { icon } from "./icons.js";
import { thumbnail } from "./pictures.js";
import { isDraft, noun, pin, session, state, subscribe } from "./state.js";
import { complain } from "./toasts.js";

const PAGE = 60;
const MOST_SHOWN = 960;
const MOST_CHIPS = 8;
const ORDERS = { best: "Best matches", questions: "Worth asking" };

export class Library {
  #class = null;
  #order = "best";
  #count = PAGE;
  #reply = null; // the ranking on show
  #asked = null; // what it is the answer to
  #selected = new Set(); // rows of the library
  #answered = new Map(); // from a row to true or false, until the next ranking
  #tiles = new Map(); // by row
  #anchor = 0; // where a range begins
  #root;
  #tally = h("span.tally");
  #chips = h("div.chips", { role: "group", "aria-label": "Class to find" });
  #orders = h("div.segments", { role: "group", "aria-label": "Order" });
  #summary = h("p.note.grow", { role: "status" });
  #message = h("div");
  #grid = h(state.kind === "text" ? "div.matches.quotes" : "div.matches", { role: "group", "aria-label": "Matches", tabIndex: -1 });
  #more = h("div.stack");
  #bar = h("div.answering", { hidden: state.read_only, tabIndex: -1 });

  constructor(root) {
    this.#root = root;
    const rescan = button("plain", "flip", "Look for new files", () => this.#rescan(), { hidden: state.read_only });
    const heading = h("div.heading", {}, h("h2", {}, "Library"), this.#tally, h("div.tools", {}, rescan));
    const panel = h("div.card.finder", {}, this.#chips, h("div.ordering", {}, this.#orders, this.#summary), this.#message, this.#grid, this.#more);
    fill(root, heading, panel, this.#bar);
    root.onkeydown = (event) => this.#onKey(event);
    subscribe(() => this.load());
  }

  choose(target) {
    this.#class = target;
    if (target) pin(target);
    this.#restart();
  }

  /** Ranks again if anything has changed. While something is selected or being learnt, the grid holds still. */
  async load() {
    if (!this.#root.offsetParent) return;
    if (!this.#class || isDraft(this.#class)) this.#class = state.cards.find(({ examples }) => examples) ?? null;
    this.#drawControls();
    const query = { order: this.#order, count: this.#count, ...(this.#class && { class_id: this.#class.id }) };
    const asked = JSON.stringify([session(), query]);
    if (asked === this.#asked) return;
    this.#asked = asked;
    try {
      let reply;
      while ((reply = await get("page/library", query)).progress && asked === this.#asked) this.#drawProgress(reply.progress);
      if (asked !== this.#asked) return;
      const isSameList = reply.scan === this.#reply?.scan && reply.class_id === this.#reply.class_id;
      const isGrowing = reply.session === this.#reply?.session;
      if (isSameList && !isGrowing && (this.#selected.size || this.#isLearning())) return void (this.#asked = null);
      if (!isSameList) this.#clear();
      this.#show(reply);
    } catch (error) {
      if (asked !== this.#asked) return;
      this.#asked = null;
      this.#clear();
      if (error.status === 404 && !state.cards.includes(this.#class)) return this.choose(null); // the class has gone
      fill(this.#message, problem(error.message));
    }
  }

  #isLearning = () => this.#class?.answering > 0;

  #clear() {
    this.#reply = null;
    this.#selected.clear();
    this.#answered.clear();
    this.#tiles.clear();
    [this.#grid, this.#more, this.#summary].forEach((part) => fill(part));
    this.#drawSelection();
  }

  #restart() {
    this.#count = PAGE;
    this.#asked = null;
    this.#clear();
    this.load();
  }

  async #rescan() {
    await post("page/library/rescan", {}).catch((error) => complain(error.message));
    this.#restart();
  }

  #drawControls() {
    const taught = state.cards.filter(({ examples }) => examples).slice(0, MOST_CHIPS);
    const offered = !this.#class || taught.includes(this.#class) ? taught : [...taught, this.#class];
    const chip = (target) => {
      const properties = { "aria-pressed": target === this.#class, "data-key": target.id, onclick: () => this.choose(target) };
      return h("button.plain", properties, dot(target.id), h("span", {}, target.name));
    };
    const pick = async () => {
      const target = await pickClass("Find", { orNew: false });
      if (target) this.choose(target);
    };
    const order = ([name, text]) => {
      const onclick = () => ((this.#order = name), this.#restart());
      return h("button", { "aria-pressed": name === this.#order, "data-key": name, onclick }, text);
    };
    fill(this.#chips, offered.map(chip), offered.length < state.totals.classes && button("bare.link", null, "Another class…", pick));
    fill(this.#orders, Object.entries(ORDERS).map(order));
    this.#orders.parentNode.hidden = !this.#class;
  }

  #drawProgress({ done, total }) {
    const far = total ? ` ${done.toLocaleString("en")} of ${total.toLocaleString("en")}` : "";
    const text = `Reading the library…${far}. What has been read is kept, and you can go on teaching meanwhile.`;
    fill(this.#message, h("p.dropzone", {}, h("i.spinner"), text));
  }

  #show(reply) {
    const { shown, size, matches, has_more_matches, unreadable, taught, rejected } = (this.#reply = reply);
    const focusedAt = [...this.#grid.children].indexOf(document.activeElement);
    this.#tiles = new Map(shown.map((one) => [one.row, this.#tile(one)]));
    this.#answered.clear();
    this.#tally.textContent = `${count(size, noun())} in ${state.library}`;
    const likely = `${has_more_matches ? "Over " : ""}${count(matches, "likely match", "likely matches")} left`;
    const found = this.#order === "best" ? likely : "Your answers to these teach it most";
    fill(this.#summary, this.#class && `${found}. So far: ${taught} yes, ${rejected} no.`);
    const idle = this.#class ? `Every ${noun()} here has been answered.` : `Give a class about five ${noun()}s, and then find more of it here.`;
    fill(this.#message, !shown.length && h("p.dropzone", {}, idle));

    const firstUnlikely = this.#order === "best" ? shown.find(({ match }) => !match) : undefined;
    const divider = firstUnlikely && h("p.note.whole.divider", {}, `Probably not ${this.#class.name}`);
    fill(this.#grid, shown.map((one) => [one === firstUnlikely && divider, this.#tiles.get(one.row)]));
    const tiles = [...this.#tiles.values()];
    if (focusedAt >= 0 && !tiles.includes(document.activeElement)) (tiles[focusedAt] ?? tiles.at(-1))?.focus({ preventScroll: true });

    const more = button("plain", null, "Show more", () => ((this.#count += PAGE), this.load()));
    const failures = unreadable.shown.map(({ input, error }) => h("p.note", {}, `${input}: ${error}`));
    const skipped = h("details.note", {}, h("summary", {}, `${count(unreadable.count, "file")} could not be read`), failures);
    fill(this.#more, shown.length === this.#count && this.#count < MOST_SHOWN && more, unreadable.count > 0 && skipped);
    this.#drawSelection();
  }

  /** A tile lasts from one ranking to the next, so that its picture and its focus do. */
  #tile({ row, input, score }) {
    const content = () => (state.kind === "text" ? h("span", {}, input) : thumbnail(`page/library/${this.#reply.scan}/${row}`, input));
    const properties = { "aria-label": input, "data-key": row, title: input, onclick: (event) => this.#onClick(row, event) };
    const tile = this.#tiles.get(row) ?? h("button.example", properties, content(), h("small.likelihood"), h("b.mark"));
    tile.querySelector(".likelihood").textContent = percent(score);
    return tile;
  }

  #drawSelection() {
    const tiles = [...this.#tiles.values()];
    const entry = tiles.includes(document.activeElement) ? document.activeElement : tiles[0];
    for (const [row, tile] of this.#tiles) {
      const answer = this.#answered.get(row);
      tile.tabIndex = tile === entry ? 0 : -1;
      tile.setAttribute("aria-pressed", this.#selected.has(row));
      tile.classList.toggle("answered", answer !== undefined);
      fill(tile.querySelector(".mark"), icon(answer === false ? "close" : "check"));
    }
    const size = this.#selected.size;
    const likely = (this.#reply?.shown ?? []).filter(({ match }) => match).map(({ row }) => row);
    const answer = (look, symbol, text, key, isYes) =>
      h(`button.${look}`, { "data-key": key, "aria-keyshortcuts": key, onclick: () => this.#answer(isYes) }, icon(symbol), h("span", {}, text), h("kbd.pointer", { "aria-hidden": true }, key));
    const acting = size > 0 && [
      h("strong.grow", {}, `${size} selected`),
      answer("primary", "check", ["Yes", h("span.of-class", {}, `, ${this.#class.name}`)], "Y", true),
      answer("plain", "close", "No", "N", false),
      iconButton("close", "Clear the selection", () => this.#select([])),
    ];
    const keys = h("span.pointer", {}, " Shift-click takes a range. Or use the arrows, Space, Y and N.");
    const hint = tiles.length > 0 && [
      h("p.note.grow", {}, `Select ${noun()}s, and say whether they are ${this.#class.name}.`, keys),
      likely.length > 0 && button("plain", null, "Select the likely ones", () => this.#select(likely)),
    ];
    fill(this.#bar, acting || hint);
  }

  #select(rows) {
    if (state.read_only) return;
    this.#selected = new Set(rows.filter((row) => !this.#answered.has(row)));
    this.#drawSelection();
    if (!this.#selected.size) this.load();
  }

  #range(to) {
    const rows = [...this.#tiles.keys()];
    const ends = [Math.max(0, rows.indexOf(this.#anchor)), rows.indexOf(to)];
    return rows.slice(Math.min(...ends), Math.max(...ends) + 1);
  }

  #onClick(row, { shiftKey }) {
    const selected = [...this.#selected];
    if (shiftKey) return this.#select([...selected, ...this.#range(row)]);
    this.#anchor = row;
    this.#select(this.#selected.has(row) ? selected.filter((other) => other !== row) : [...selected, row]);
  }

  #onKey(event) {
    const key = event.key.toLowerCase();
    const isCommand = event.ctrlKey || event.metaKey || event.altKey;
    if (isCommand && key === "a") this.#select([...this.#tiles.keys()]);
    else if (isCommand) return;
    else if (key === "escape") this.#select([]);
    else if (key === "y" || key === "n") event.repeat || this.#answer(key === "y");
    else if (!this.#moveFocus(key, event.shiftKey)) return;
    event.preventDefault();
  }

  #focusedRow = () => [...this.#tiles].find(([, tile]) => tile === document.activeElement)?.[0];

  /** Returns whether the key was one that moves. */
  #moveFocus(key, isSelecting) {
    const from = this.#focusedRow();
    if (from === undefined) return false;
    const rows = [...this.#tiles.keys()];
    const at = rows.indexOf(from);
    const isInColumn = (row) => this.#tiles.get(row).offsetLeft === this.#tiles.get(from).offsetLeft;
    const moves = {
      arrowleft: rows[at - 1],
      arrowright: rows[at + 1],
      arrowup: rows.slice(0, at).findLast(isInColumn),
      arrowdown: rows.slice(at + 1).find(isInColumn),
      home: rows[0],
      end: rows.at(-1),
    };
    if (!Object.hasOwn(moves, key)) return false;
    const to = moves[key] ?? from;
    this.#tiles.get(to).focus();
    this.#anchor = isSelecting ? from : to;
    if (isSelecting) this.#select([...this.#selected, ...this.#range(to)]);
    else this.#drawSelection();
    return true;
  }

  /** For the selection, or else for the one that has the focus. */
  async #answer(isYes) {
    const chosen = this.#selected.size ? [...this.#selected] : [this.#focusedRow()];
    const rows = chosen.filter((row) => row !== undefined && !this.#answered.has(row));
    if (state.read_only || !rows.length) return;
    const target = this.#class;
    if (this.#focusedRow() === undefined) this.#tiles.get(rows[0]).focus({ preventScroll: true });
    rows.forEach((row) => this.#answered.set(row, isYes));
    this.#selected.clear();
    this.#drawSelection();
    const isLearnt = await changes.answer(target, this.#reply.scan, rows, isYes);
    this.#asked = null;
    if (isLearnt || target !== this.#class) return this.load();
    rows.forEach((row) => this.#answered.delete(row));
    this.#select([...this.#selected, ...rows]);
  }
}
