import { hasToken, setToken } from "./api.js";
import { lastStep, undo } from "./changes.js";
import { problem, submitting } from "./dialogs.js";
import { button, byId, fill, h } from "./dom.js";
import { showDownload } from "./download.js";
import { showHistory } from "./history.js";
import { Library } from "./library.js";
import { refresh, state, subscribe } from "./state.js";
import { watch } from "./status.js";
import { mountTeach } from "./teach.js";
import { mountTester } from "./tester.js";

function mountTools() {
  const back = button("bare", "undo", "Undo", () => undo(), { hidden: state.read_only });
  const save = button("primary", "download", "Download", showDownload);
  const draw = () => {
    const step = lastStep();
    back.disabled = !step;
    back.title = step ? `Undo: ${step.news}` : "This tab has nothing to undo. History goes further back.";
    save.disabled = !state.totals.classes;
  };
  fill(byId("tools"), back, button("bare", "history", "History", showHistory), save);
  addEventListener("keydown", (event) => {
    const isUndo = (event.ctrlKey || event.metaKey) && event.key === "z" && !event.shiftKey && !event.repeat;
    if (isUndo && !state.read_only && !event.target.closest("input, textarea, dialog")) back.click();
  });
  subscribe(draw);
  draw();
}

/** A narrow screen shows one column at a time. A wide one has the classes and Try it side by side. */
function showView(view) {
  document.body.dataset.view = view;
  const tab = (name, symbol, text) => button("bare", symbol, text, () => (showView(name), scrollTo(0, 0)), { "aria-pressed": name === view });
  fill(byId("tabs"), tab("teach", "grid", "Classes"), tab("try", "spark", "Try it"), library && tab("library", "search", "Library"));
  library?.load();
}

function askToken() {
  return new Promise((resolve) => {
    const field = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", "aria-label": "Token" });
    const form = h(
      "form.card.stack.gate",
      submitting(() => (form.remove(), resolve(field.value.trim()))),
      h("h2", {}, "This model needs a token"),
      h("p.note", {}, "Ask whoever started the server for it. It is kept until you close this tab."),
      hasToken() && problem("That token was not accepted."),
      field,
      h("button.primary", {}, "Open"),
    );
    document.body.append(form);
    field.focus();
  });
}

async function connect() {
  for (;;) {
    try {
      return await refresh();
    } catch (error) {
      Object.assign(byId("banner"), { hidden: error.status === 403, textContent: error.message });
      if (error.status === 403) setToken(await askToken());
      else await new Promise((resolve) => setTimeout(resolve, 2000));
    }
  }
}

await connect();
document.title = `${state.name} · warpedit`;
byId("workspace").textContent = state.name;
mountTools();
const library = state.library && new Library(byId("library"));
mountTeach(byId("teach"), library && ((target) => (library.choose(target), showView("library"), scrollTo(0, 0))));
mountTester(byId("try"));
showView(state.read_only ? "try" : "teach");
document.querySelector("main").hidden = false;
watch();
