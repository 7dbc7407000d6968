// The dialog that takes photos for a class.

import { Camera } from "./camera.js";
import { dialog, problem } from "./dialogs.js";
import { button, count, fill, h, iconButton } from "./dom.js";
import { chooseFiles, inputsOf } from "./files.js";
import { icon } from "./icons.js";

const BURST_MS = 350;

/** Resolves to the photos to add. */
export async function capture(label) {
  const shots = new Map(); // from each file to its preview
  let camera, burst;

  const build = (finish) => {
    const content = h("div.stack");
    camera = new Camera((reason) => {
      const choose = async () => finish([...shots.keys(), ...(await inputsOf(await chooseFiles()))]);
      const again = button("plain", "camera", "Try again", start);
      fill(content, problem(reason), h("div.actions", {}, shots.size > 0 && add, again, button("primary", "photo", "Choose photos", choose)));
    });
    const strip = h("div.strip", { tabIndex: -1 });
    const add = h("button.primary", { onclick: () => finish([...shots.keys()]) });
    const flip = iconButton("flip", "Switch camera", () => camera.flip());
    const release = () => clearInterval(burst);
    const shutter = h("button.shutter", {
      "aria-label": "Take a photo",
      onpointerdown: () => (release(), shoot(), (burst = setInterval(shoot, BURST_MS))),
      onpointerup: release,
      onpointerleave: release,
      onpointercancel: release,
      oncontextmenu: (event) => event.preventDefault(),
      onclick: (event) => event.detail === 0 && shoot(), // from the keyboard
    });

    async function shoot() {
      const file = await camera.photo();
      if (!file) return;
      const discard = () => (release(), drop(file), draw());
      const preview = h("img", { src: URL.createObjectURL(file), alt: "" });
      shots.set(file, h("button.example", { "aria-label": "Discard this photo", onclick: discard }, preview, h("b.mark", {}, icon("close"))));
      draw();
      strip.scrollLeft = strip.scrollWidth;
    }

    function draw() {
      const hint = h("p.note", {}, "Press the button, or hold it down. Turn the object and change the background between photos.");
      fill(strip, shots.size ? [...shots.values()] : hint);
      add.textContent = shots.size ? `Add ${count(shots.size, "photo")}` : "Add photos";
      add.disabled = !shots.size;
    }

    async function start() {
      shutter.disabled = flip.hidden = true;
      fill(content, h("div.stage", {}, camera.video), strip, h("div.controls", {}, h("div", {}, flip), shutter, add));
      draw();
      if (!(await camera.start())) return;
      [shutter.disabled, flip.hidden] = [false, !camera.hasOthers];
      shutter.focus();
    }

    queueMicrotask(start); // once the dialog is in the page
    return content;
  };

  function drop(file) {
    URL.revokeObjectURL(shots.get(file).firstChild.src);
    shots.delete(file);
  }

  const photos = await dialog(`Photos of ${label}`, build, "wide");
  clearInterval(burst);
  camera.stop();
  [...shots.keys()].forEach(drop);
  return photos ?? [];
}
