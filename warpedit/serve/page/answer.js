// The model's answer, the examples behind it, and the buttons that put it right.

import { reject, teach } from "./changes.js";
import { dot, pickClass, problem } from "./dialogs.js";
import { button, fill, h, hue, percent } from "./dom.js";
import { picture } from "./pictures.js";
import { classOf, noun, session, state } from "./state.js";

export class Answer {
  #input;
  #session;
  #rows = new Map(); // kept between answers, so that a click is not lost to the camera's next frame
  #verdict = h("div.verdict");
  #spoken = h("p.unseen", { role: "status" });
  #ranks = h("div.ranks");
  #nearest = h(state.kind === "text" ? "div.nearest.quoted" : "div.nearest");
  #others = h(
    "div.others",
    {},
    button("bare.link.small", "plus", "It’s something else…", () => this.#correctToOther()),
    button("bare.link.small", "close", "None of these", () => reject(this.#input), { title: "Teach the model that this belongs to no class" }),
  );
  element = h("div.answer", { role: "group", "aria-label": "Answer", tabIndex: -1 });

  clear() {
    const text = state.totals.classes ? "The answer appears here." : `Give a class some ${noun()}s first.`;
    fill(this.element, h("p.note", {}, text));
  }

  fail(message) {
    fill(this.element, problem(message));
  }

  show({ label, score, top, nearest = [] }, input, isLive) {
    this.#input = input;
    const isUnknown = label === null;
    const isLone = state.totals.classes === 1;
    this.element.classList.toggle("unknown", isUnknown);
    const detail = isUnknown ? `Unlike the ${noun()}s it was taught` : isLone && "It has only one class so far. Add another.";
    fill(
      this.#verdict,
      isUnknown ? h("i.dot.draft") : dot(top[0].id),
      h("div.grow", {}, h("strong", {}, label ?? "Unknown"), detail && h("p.note", {}, detail)),
      !isUnknown && !isLone && h("span.score", {}, percent(score)),
    );
    const speech = `Answer: ${label ?? "Unknown"}`;
    if (this.#spoken.textContent !== speech) this.#spoken.textContent = speech;
    this.#rank(top, isLive);
    fill(this.#nearest, nearest.length > 0 && h("h3", {}, "Nearest examples"), nearest.map((example) => neighbour(example, top)));
    fill(this.element, this.#verdict, this.#spoken, this.#ranks, !state.read_only && this.#others, this.#nearest);
  }

  /** Under the camera, rows must not move from under the pointer: a few classes keep their order, and many hold still. */
  #rank(top, isLive) {
    const ranked = isLive && top.length === state.totals.classes ? top.toSorted((a, b) => a.id - b.id) : top;
    const key = ({ id, label }) => `${id} ${label}`;
    const aimedAt = matchMedia("(hover)").matches ? "button:hover, :focus-visible" : "button:active";
    const isHeld = isLive && this.#session === session() && this.#ranks.querySelector(aimedAt);
    if (!isHeld) this.#rows = new Map(ranked.map((one) => [key(one), this.#rows.get(key(one)) ?? this.#row(one)]));
    this.#session = session();
    for (const [name, row] of this.#rows) {
      const score = top.find((one) => key(one) === name)?.score ?? 0;
      row.style.setProperty("--share", score);
      row.querySelector("output").textContent = percent(score);
    }
    fill(this.#ranks, [...this.#rows.values()]);
  }

  #row({ id, label }) {
    const correct = () => teach(classOf({ id, name: label }), [this.#input], { move: true });
    const naming = { "aria-label": `It’s this: ${label}`, title: `Teach the model that this is ${label}` };
    const bar = h("div.bar", {}, h("span", {}, label), h("output", { "aria-live": "off" }));
    return h("div.rank", { "--hue": hue(id) }, bar, !state.read_only && button("plain.small", null, "It’s this", correct, naming));
  }

  async #correctToOther() {
    const input = this.#input;
    const target = await pickClass("What is it?");
    if (target) teach(target, [input], { move: true });
  }
}

function neighbour(example, top) {
  const { id } = top.find(({ label }) => label === example.label) ?? state.cards.find(({ name }) => name === example.label) ?? {};
  const caption = h("figcaption", {}, dot(id), h("span", {}, example.label));
  const content = state.kind === "text" ? h("q", {}, example.source ?? "…") : h("div.example", {}, picture(example));
  return h("figure", { title: `Similarity ${example.similarity.toFixed(2)}` }, content, caption);
}
