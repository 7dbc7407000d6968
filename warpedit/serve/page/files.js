// Files from the picker, the clipboard or a drop, which may hold folders.

import { count, h } from "./dom.js";
import { state } from "./state.js";
import { complain } from "./toasts.js";

export const EXAMPLES = "application/x-warpedit-examples";

const PHOTO = /\.(jpe?g|jfif|png|webp|avif|hei[cf]|tiff?|bmp|gif|ppm|jp2)$/i;
const isClutter = ({ name }) => /^(\.|__MACOSX$|thumbs\.db$|desktop\.ini$)/i.test(name);

export function chooseFiles(multiple = true) {
  return new Promise((resolve) => {
    const accept = state.kind === "text" ? ".txt,text/plain" : "image/*,.heic,.heif";
    const finish = () => (input.remove(), resolve([...input.files]));
    const input = h("input", { type: "file", hidden: true, multiple, accept, onchange: finish, oncancel: finish });
    document.body.append(input); // Safari drops the choice of an input that is outside the page
    input.click();
  });
}

export const lines = (text) => text.split(/\r\n?|\n/).map((line) => line.trim()).filter(Boolean);

/** The photos among `files`, or their sentences for a text model. Says which files are left out. */
export async function inputsOf(files) {
  const isText = state.kind === "text";
  const fits = ({ name, type }) => (isText ? type === "text/plain" : !type || type.startsWith("image/") || PHOTO.test(name));
  const unfit = files.filter((file) => !fits(file));
  if (unfit.length) {
    const names = unfit.slice(0, 3).map(({ name }) => name).join(", ") + (unfit.length > 3 ? ", …" : "");
    const wanted = isText ? ".txt files, with a sentence on each line" : "photos";
    complain(`Skipped ${count(unfit.length, "file")}: ${names}. This model reads ${wanted}.`);
  }
  const kept = files.filter(fits);
  return isText ? (await Promise.all(kept.map(sentencesOf))).flat() : kept;
}

async function sentencesOf(file) {
  try {
    return lines(new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer()));
  } catch {
    complain(`Skipped ${file.name}: it is not UTF-8 text. Save it as UTF-8, and try again.`);
    return [];
  }
}

/** `onFiles` gets [{folders, file}], where `folders` leads from what was dropped to the file. */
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
      if (found.flat().length) onFiles(found.flat());
      else complain("There are no files in what was dropped.");
    } catch (error) {
      complain(`What was dropped cannot be read. ${error.message}`);
    }
  });
}

async function walk(entry, folders) {
  if (isClutter(entry)) return [];
  if (entry instanceof File) return [{ folders, file: entry }];
  if (entry.isFile) return [{ folders, file: await new Promise((...ends) => entry.file(...ends)) }];
  const [reader, found] = [entry.createReader(), []];
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length; ) {
    for (const child of some) found.push(...(await walk(child, [...folders, entry.name])));
  }
  return found;
}

// A drop that misses must not replace the page with the photo.
for (const kind of ["dragover", "drop"]) {
  addEventListener(kind, (event) => {
    if (event.defaultPrevented || !event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    event.dataTransfer.dropEffect = "none";
  });
}
