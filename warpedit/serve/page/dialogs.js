import { get } from "./api.js";
import { button, fill, h, hue, iconButton } from "./dom.js";
import { icon } from "./icons.js";
import { classOf, draft, state } from "./state.js";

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

export const confirm = (title, text, action) =>
  dialog(title, (finish) => {
    const keep = button("plain", null, "Cancel", () => finish(), { autofocus: true });
    return h("div.stack", {}, h("p", {}, text), h("div.actions", {}, keep, button("plain.danger", null, action, () => finish(true))));
  });

/**
 * Resolves to a class, which with `orNew` may be a draft. Enter takes the class whose whole name was typed, and otherwise
 * makes a new one. Where none can be made, it takes the only match.
 */
export const pickClass = (title, { except, orNew = true, note } = {}) =>
  dialog(title, (finish) => {
    const list = h("div.choices");
    const hint = orNew ? "Find a class, or name a new one" : "Find a class";
    const field = nameField(hint, { placeholder: hint, autofocus: true, oninput: draw });
    const choice = (target) => {
      const badge = target.builtin && h("span.badge", {}, "Built-in");
      return h("button.choice", { type: "button", onclick: () => finish(target) }, dot(target.id), h("span", {}, target.handle ?? target.name), badge);
    };

    /** Resolves to the button that Enter stands for, if any. */
    async function draw() {
      const typed = tidy(field.value);
      const reply = await get("page/classes", { search: typed }).catch((error) => void fill(list, problem(error.message)));
      if (!reply || typed !== tidy(field.value)) return null;
      const drafts = orNew ? state.drafts.filter(({ name }) => name.toLowerCase().includes(typed.toLowerCase())) : [];
      const drafted = drafts.filter(({ name }) => name === typed);
      const choices = (targets) => targets.filter((target) => target !== except).map(choice);
      const named = choices([...drafted, ...reply.named.map(classOf)]);
      const others = choices([...drafts.filter(({ name }) => name !== typed), ...reply.others.map(classOf)]);
      const isNew = orNew && typed && reply.is_free && !drafted.length;
      const create = isNew ? [button("choice", "plus", `New class “${typed}”`, () => finish(draft(typed)))] : [];
      const [meant = []] = [named, create, orNew ? [] : others].filter((some) => some.length);
      const usual = typed && meant.length === 1 ? meant[0] : null;
      usual?.classList.add("usual");
      const isEmpty = !named.length && !create.length && !others.length;
      const remark =
        (isEmpty && (orNew && !typed ? "Type a name for the class." : "No other class matches.")) ||
        (reply.count > reply.others.length && "Type more of the name to see the others.");
      fill(list, named, create, others, remark && h("p.note", {}, remark));
      return usual;
    }

    draw();
    return h("form.stack", submitting(async () => (await draw())?.click()), note && h("p.note", {}, note), field, list);
  });

export const dot = (id) => h(id === undefined ? "i.dot.draft" : "i.dot", { "--hue": hue(id ?? 0) });

export const problem = (text) => h("p.problem", { role: "alert" }, icon("alert"), h("span", {}, text));
