// How readily the model answers "unknown".

import { calibrate } from "./changes.js";
import { fill, h, percent } from "./dom.js";
import { noun, state, subscribe } from "./state.js";

export function unknownControl() {
  const levels = h("div.segments", { role: "group", "aria-label": "Say unknown" });
  const note = h("p.note");
  const element = h("div.strictness", {}, h("h3", {}, "Say “unknown”"), levels, note);

  function draw() {
    const { calibration, awaited } = state.unknown;
    const rate = awaited ? null : (calibration?.reject_rate ?? 0); // while it is awaited, no level has been chosen
    const level = ([name, wanted]) => {
      const set = () => (wanted !== rate || calibration?.stale) && calibrate(wanted, name);
      return h("button", { "data-key": name, "aria-pressed": wanted === rate, disabled: state.read_only, onclick: () => void set() }, name);
    };
    element.hidden = !state.totals.classes;
    fill(levels, Object.entries(state.unknown.levels).map(level));
    if (calibration?.stale) note.textContent = "The model has changed since this was set. Choose a level again.";
    else if (rate) note.textContent = `About ${percent(rate)} of ${noun()}s of your own classes get it too.`;
    else if (awaited) note.textContent = `Unless you choose, Normal comes on with the next ${noun()} you add.`;
    else note.textContent = `Every ${noun()} gets the closest class, however unlike it.`;
  }

  subscribe(draw);
  draw();
  return element;
}
