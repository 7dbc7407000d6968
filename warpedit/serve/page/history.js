import { get } from "./api.js";
import { goBack } from "./changes.js";
import { dialog, problem } from "./dialogs.js";
import { button, fill, h } from "./dom.js";
import { session, state, subscribe } from "./state.js";

const PAGE = 50;
const when = new Intl.DateTimeFormat(undefined, { day: "numeric", month: "short", hour: "numeric", minute: "2-digit" });

let redraw = null; // while the dialog is open
subscribe(() => redraw?.());

export async function showHistory() {
  const build = (finish) => {
    const list = h("ol.timeline", { tabIndex: -1 });
    let most = PAGE;
    const step = (entry) => {
      const naming = { "aria-label": `Go back to: ${entry.text}`, "data-key": entry.session };
      const back = !state.read_only && !entry.pruned && button("plain.small", null, "Go back", () => (finish(), goBack(entry)), naming);
      const end = entry.session === session() ? h("span.badge", {}, "Current") : back;
      return h("li", {}, h("div.grow", {}, h("strong", {}, entry.text), h("p.note", {}, when.format(new Date(entry.created)))), end);
    };
    redraw = async () => {
      try {
        const { count, shown } = await get("page/history", { count: most });
        const older = count > most && h("li", {}, button("plain", null, "Show older", () => ((most += PAGE), redraw())));
        fill(list, shown.map(step), older);
      } catch (error) {
        fill(list, h("li", {}, problem(error.message)));
      }
    };
    redraw();
    return [h("p.note", {}, "Going back is a change too, so it loses nothing."), list];
  };
  await dialog("History", build, "drawer");
  redraw = null;
}
