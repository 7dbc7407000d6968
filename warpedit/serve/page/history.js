import { goBack } from "./changes.js";
import { dialog } from "./dialogs.js";
import { button, fill, h } from "./dom.js";
import { session, state } from "./state.js";

const PAGE = 50;
const when = new Intl.DateTimeFormat(undefined, { day: "numeric", month: "short", hour: "numeric", minute: "2-digit" });

export const showHistory = () =>
  dialog("History", (finish) => {
    const list = h("ol.timeline", { tabIndex: -1 });
    const step = (entry) => {
      const details = `Session ${entry.session} · ${when.format(new Date(entry.created))}`;
      const naming = { "aria-label": `Go back to session ${entry.session}` };
      const back = !state.read_only && !entry.pruned && button("plain.small", null, "Go back", () => (finish(), goBack(entry.session)), naming);
      const end = entry.session === session() ? h("span.badge", {}, "Current") : back;
      return h("li", {}, h("div.grow", {}, h("strong", {}, entry.summary), h("p.note", {}, details)), end);
    };
    const draw = (most) => {
      const older = state.log.length > most && h("li", {}, button("plain", null, "Show older", () => draw(most + PAGE)));
      fill(list, state.log.slice(-most).reverse().map(step), older);
    };
    draw(PAGE);
    return [h("p.note", {}, "Going back is a change too, so it loses nothing."), list];
  }, "drawer");
