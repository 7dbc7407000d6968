import { button, fill, h, hue, iconButton } from "./dom.js";
import { icon } from "./icons.js";
import { isTaught, state } from "./state.js";

const MOST_CHOICES = 50;

/** Resolves to what `build`'s content passes to `finish`, or to null if the dialog is dismissed. */
export function dialog(title, build, look = "narrow") {
  return new Promise((resolve) => {
    let result = null;
    const finish = (value = null) => ((result = value), element.close());
    const element = h(
      `dialog.${look}`,
      { "aria-label": title, onclose: () => (element.remove(), resolve(result)) },
      h("header", {}, h("h2", {}, title), iconButton("close", "Close", () => finish())),
      h("div.content", {}, build(finish)),
    );
    document.body.append(element);
    element.showModal();
    element.querySelector("input[type=text]")?.select();
  });
}

export const tidy = (name) => name.trim().normalize("NFC");

export const nameField = (label, properties = {}) =>
  h("input", { type: "text", maxLength: 255, autocomplete: "off", "aria-label": label, ...properties });

/** Form properties that call `act` in place of loading another page. */
export const submitting = (act) => ({ onsubmit: (event) => (event.preventDefault(), act()) });

export const askName = (old) =>
  dialog(`Rename ${old}`, (finish) => {
    const field = nameField("New name", { value: old, required: true, autofocus: true });
    const done = () => finish(tidy(field.value) === old ? null : tidy(field.value) || null);
    return h("form.inline", submitting(done), field, h("button.primary", {}, "Rename"));
  });

/** Resolves to the name of a class that can take examples. With `orNew`, it may be one that does not exist yet. */
export const pickClass = (title, { except, orNew = true, note } = {}) =>
  dialog(title, (finish) => {
    const known = [...state.classes.filter(isTaught), ...(orNew ? state.drafts.map((name) => ({ name })) : [])];
    const list = h("div.choices");
    const hint = orNew ? "Find a class, or name a new one" : "Find a class";
    const field = nameField(hint, { placeholder: hint, autofocus: true, oninput: draw });
    function draw() {
      const typed = tidy(field.value);
      const found = known.filter(({ name }) => name !== except && name.toLowerCase().includes(typed.toLowerCase()));
      found.sort((a, b) => (b.name === typed) - (a.name === typed));
      const choice = ({ id, name }) =>
        h("button.choice", { type: "button", onclick: () => finish(name) }, dot(id), h("span", {}, name));
      const isNew = orNew && typed && !known.some(({ name }) => name === typed);
      fill(
        list,
        found.slice(0, MOST_CHOICES).map(choice),
        isNew && button("choice", "plus", `New class “${typed}”`, () => finish(typed)),
        !found.length && !isNew && h("p.note", {}, orNew ? "Type a name for the class." : "No other class matches."),
      );
    }
    draw();
    const first = () => field.value.trim() && list.querySelector("button")?.click();
    return h("form.stack", submitting(first), note && h("p.note", {}, note), field, list);
  });

export const dot = (id) => h(id === undefined ? "i.dot.draft" : "i.dot", { "--hue": hue(id ?? 0) });

export const problem = (text) => h("p.problem", { role: "alert" }, icon("alert"), h("span", {}, text));
