// Building elements. Strings become text nodes and are never parsed, so users' names stay inert.

import { icon } from "./icons.js";

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** h("p.note", {hidden: true, onclick}, "text", child). A property named "--x" sets that CSS variable. */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties)) {
    if (value === undefined || value === null) continue;
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (name.includes("-") || name === "role") element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...present(children));
  return element;
}

export function button(look, symbol, text, onclick, properties = {}) {
  const all = { type: "button", onclick, "data-key": text, ...properties };
  return h(`button.${look}`, all, symbol && icon(symbol), text && h("span", {}, text));
}

export const iconButton = (symbol, label, onclick) =>
  button("bare.round", symbol, "", onclick, { "aria-label": label, title: label, "data-key": symbol });

/** Replace the children. The keyboard's focus goes to its element's successor, found by data-key. */
export function fill(parent, ...children) {
  const wanted = present(children);
  if (wanted.length === parent.childNodes.length && wanted.every((child, at) => parent.childNodes[at] === child)) return;
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  parent.replaceChildren(...wanted);
  if (!focused) return;
  const key = focused.dataset.key;
  const twin = focused.isConnected ? focused : key && parent.querySelector(`[data-key="${CSS.escape(key)}"]`);
  (twin || parent.closest("[tabindex]"))?.focus({ preventScroll: true });
}

export const count = (number, noun, plural = `${noun}s`) => `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;

export const percent = (share) => `${Math.round(100 * share)}%`;

/** Steps of the golden angle keep the colours of neighbouring classes far apart. */
export const hue = (id) => (275 + 137.5 * id) % 360;
