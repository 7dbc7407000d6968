// How readily the model answers "unknown".

import { USUAL_REJECT_RATE, calibrate } from "./changes.js";
import { fill, h, percent } from "./dom.js";
import { noun, state, subscribe } from "./state.js";

const LEVELS = [
  ["Never", 0],
  ["Seldom", 0.01],
  ["Normal", USUAL_REJECT_RATE],
  ["Readily", 0.15],
];

export function unknownControl() {
  const levels = h("div.segments", { role: "group", "aria-label": "Say unknown" });
  const note = h("p.note");
  const element = h("div.strictness", {}, h("h3", {}, "Say “unknown”"), levels, note);

  function draw() {
    const { calibration } = state.log.at(-1);
    const rate = calibration?.reject_rate ?? 0;
    const level = ([name, wanted]) => {
      const set = () => (wanted !== rate || calibration?.stale) && calibrate(wanted, `Unknown is set to ${name}`);
      return h("button", { "data-key": name, "aria-pressed": wanted === rate, disabled: state.read_only, onclick: () => void set() }, name);
    };
    element.hidden = !state.classes.length;
    fill(levels, LEVELS.map(level));
    if (calibration?.stale) note.textContent = "The model has changed since this was set. Choose a level again.";
    else if (rate) note.textContent = `About ${percent(rate)} of ${noun()}s of your own classes get it too.`;
    else if (!calibration && state.log[0].classes === 0) note.textContent = `It comes on by itself once there are enough ${noun()}s.`;
    else note.textContent = `Every ${noun()} gets the closest class, however unlike it.`;
  }

  subscribe(draw);
  draw();
  return element;
}
