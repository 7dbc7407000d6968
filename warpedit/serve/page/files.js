// Files from the picker, the clipboard or a drop, which may hold folders.

import { pageForm, plainly, post } from "./api.js";
import { h } from "./dom.js";
import { state } from "./state.js";
import { complain } from "./toasts.js";

export const EXAMPLES = "application/x-warpedit-examples";

const FORM_BYTES_PER_FILE = 4096;
const isClutter = ({ name }) => /^(\.(?!.*\.icloud$)|__MACOSX$|thumbs\.db$|desktop\.ini$)/i.test(name);

export const isText = (input) => typeof input === "string";
const sizeOf = (input) => (isText(input) ? 6 * input.length : input.size) + FORM_BYTES_PER_FILE;
const hasPhotoSuffix = ({ name }) => state.photo_suffixes.some((suffix) => name.toLowerCase().endsWith(suffix));
export const mayBePhoto = (file) => !file.type || file.type.startsWith("image/") || hasPhotoSuffix(file);

export function chooseFiles(multiple = true) {
  return new Promise((resolve) => {
    const accept = state.kind === "text" ? ".txt,.csv,.tsv,.jsonl,.xlsx,text/plain" : "image/*,.heic,.heif";
    const finish = () => (input.remove(), resolve([...input.files]));
    const input = h("input", { type: "file", hidden: true, multiple, accept, onchange: finish, oncancel: finish });
    document.body.append(input); // Safari drops the choice of an input that is outside the page
    input.click();
  });
}

export const lines = (text) => text.split(/\r\n?|\n/).map((line) => line.trim()).filter(Boolean);

/** The inputs in order, in parts that each fit in a request. */
export function withinLimits(inputs) {
  const parts = [];
  let room = 0;
  for (const input of inputs) {
    if (sizeOf(input) > room || parts.at(-1).length === state.limits.inputs) {
      parts.push([]);
      room = state.limits.bytes;
    }
    parts.at(-1).push(input);
    room -= sizeOf(input);
  }
  return parts;
}

/** Resolves to {inputs, notes, warnings}: the photos or sentences in files that were given for one class, and what is left out. */
export async function inputsOf(files) {
  const { kept, notes } = await sendable(files, state.kind === "text" ? () => true : mayBePhoto);
  if (state.kind === "image") return { inputs: kept, notes };
  const inputs = [];
  const warnings = [];
  for (const part of withinLimits(kept)) {
    const reply = await post("page/read", pageForm({ names: [], labelled: false }, part));
    reply.inputs.forEach(({ text }) => inputs.push(text));
    notes.push(...reply.notes.map(plainly));
    warnings.push(...reply.warnings.map(plainly));
  }
  return { inputs, notes, warnings };
}

/**
 * Resolves to {labelled: [{label, input}], notes, warnings}, as the command line would read these files in a folder.
 * The server is told the photos' names alone. It gets the other files whole, those nearest the top first, as far as they fit.
 */
export async function classesOf(files) {
  const depth = ({ name }) => name.split("/").length;
  const others = files.filter((file) => !hasPhotoSuffix(file)).sort((a, b) => depth(a) - depth(b));
  const { kept, notes } = await sendable(others, () => true);
  const sent = new Set(withinLimits(kept)[0]);
  const named = files.filter((file) => !sent.has(file) && (hasPhotoSuffix(file) || kept.includes(file)));
  if (!sent.size && !named.length) return { labelled: [], notes, warnings: [] };
  const reply = await post("page/read", pageForm({ names: named.map(({ name }) => name), labelled: true }, sent));
  const unpacked = ({ name, data }) => new File([Uint8Array.from(atob(data), (byte) => byte.charCodeAt(0))], name);
  const found = reply.inputs.map((one) => ({ label: one.label, input: one.text ?? named[one.place] ?? unpacked(one) }));
  const photos = await sendable(found.map(({ input }) => input).filter((input) => !isText(input)), () => true);
  const usable = new Set(photos.kept);
  return {
    labelled: found.filter(({ input }) => isText(input) || usable.has(input)),
    notes: [...notes, ...reply.notes.map(plainly), ...photos.notes],
    warnings: reply.warnings.map(plainly),
  };
}

/** One file that the browser cannot read, or that is too large, would fail a whole request. */
async function sendable(files, fits) {
  const kept = [];
  const notes = [];
  for (const file of files) {
    if (!fits(file)) notes.push(`${file.name}: it is not a photo`);
    else if (sizeOf(file) > state.limits.bytes) notes.push(`${file.name}: it is past the limit of ${state.limits.bytes / 1e6} MB`);
    else await file.slice(0, 1).arrayBuffer().then(() => kept.push(file), () => notes.push(`${file.name}: it cannot be read`));
  }
  return { kept, notes };
}

/** `onFiles` gets files whose names are their paths within what was dropped. */
export function acceptDrops(element, onFiles, onExamples) {
  const wanted = ({ dataTransfer: { types } }) => (types.includes(EXAMPLES) ? onExamples : types.includes("Files"));
  element.addEventListener("dragover", (event) => {
    if (!wanted(event)) return;
    event.preventDefault();
    element.classList.add("over");
  });
  element.addEventListener("dragleave", () => element.classList.remove("over"));
  element.addEventListener("drop", async (event) => {
    if (!wanted(event)) return;
    event.preventDefault();
    element.classList.remove("over");
    if (event.dataTransfer.types.includes(EXAMPLES)) return onExamples(JSON.parse(event.dataTransfer.getData(EXAMPLES)));
    const items = [...event.dataTransfer.items].filter(({ kind }) => kind === "file");
    try {
      const found = await Promise.all(items.map((item) => walk(item.webkitGetAsEntry() ?? item.getAsFile(), [])));
      if (found.flat().length) await onFiles(found.flat());
      else complain("There are no files in what was dropped.");
    } catch (error) {
      complain(error.message);
    }
  });
}

async function walk(entry, folders) {
  if (isClutter(entry)) return [];
  if (entry instanceof File) return [entry];
  if (entry.isFile) {
    const file = await new Promise((...ends) => entry.file(...ends)).catch(() => new Blob()); // it is reported as empty
    return [new File([file], [...folders, entry.name].join("/"), { type: file.type })];
  }
  const reader = entry.createReader();
  const found = [];
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
    for (const child of some) found.push(await walk(child, [...folders, entry.name]));
  }
  return found.flat();
}

// A drop that misses must not replace the page with the photo.
for (const kind of ["dragover", "drop"]) {
  addEventListener(kind, (event) => {
    if (event.defaultPrevented || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    event.dataTransfer.dropEffect = "none";
  });
}
