import { button, byId, h, iconButton } from "./dom.js";
import { icon } from "./icons.js";

const SHOWN_MS = 7000;
const MOST_ERRORS = 3;
const MOST_LISTED = 200;

/** News replaces the news before it, and leaves by itself. `action` is [text, function]. */
export function tell(text, action) {
  byId("toasts").querySelector(".news")?.remove();
  const toast = show("news", "check", text, action);
  const leave = () => (toast.matches(":hover, :focus-within") ? setTimeout(leave, SHOWN_MS) : toast.remove());
  setTimeout(leave, SHOWN_MS);
}

export function listing(title, lines) {
  const more = lines.length > MOST_LISTED ? [`… and ${lines.length - MOST_LISTED} more`] : [];
  return [title, ...lines.slice(0, MOST_LISTED), ...more].join("\n");
}

/** All of them, or those with this text. */
export function clearErrors(text) {
  for (const error of byId("toasts").querySelectorAll(".error")) if (!text || error.textContent === text) error.remove();
}

/** An error stays until it is dismissed, or until the user goes on to another change. */
export function complain(text) {
  const errors = [...byId("toasts").querySelectorAll(".error")];
  errors.filter((old, at) => old.textContent === text || at <= errors.length - MOST_ERRORS).forEach((old) => old.remove());
  show("error", "alert", text).setAttribute("role", "alert");
}

function show(kind, symbol, text, [label, act] = []) {
  const toast = h(
    `div.toast.${kind}`,
    {},
    icon(symbol),
    h("p", {}, text),
    label && button("bare", null, label, () => (toast.remove(), act())),
    iconButton("close", "Dismiss", () => toast.remove()),
  );
  byId("toasts").append(toast);
  return toast;
}
