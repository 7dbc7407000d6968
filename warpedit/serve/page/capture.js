// The dialog that takes photos for a class.

import { Camera } from "./camera.js";
import { dialog, problem } from "./dialogs.js";
import { button, count, fill, h, iconButton } from "./dom.js";
import { chooseFiles } from "./files.js";
import { unsavedPhoto } from "./pictures.js";
import { announce, pin } from "./state.js";

const BURST_MS = 350;

/**
 * Each shot goes straight to the class's unsaved photos, so closing the dialog loses none. Resolves to null then, and
 * otherwise to the files that were chosen to be added with the shots.
 */
export async function capture(target) {
  let camera;
  let burst;
  pin(target);

  const build = (finish) => {
    const content = h("div.stack.capture");
    camera = new Camera((reason) => {
      const choose = async () => finish(await chooseFiles());
      const again = button("plain", "camera", "Try again", start);
      fill(content, problem(reason), h("div.actions", {}, target.unsaved.length > 0 && add, again, button("primary", "photo", "Choose photos", choose)));
    });
    const strip = h("div.strip", { tabIndex: -1 });
    const add = h("button.primary", { onclick: () => finish([]) });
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
      target.unsaved.push(file);
      announce();
      draw();
      strip.scrollLeft = strip.scrollWidth;
    }

    function draw() {
      const hint = h("p.note", {}, "Press the button, or hold it down. Turn the object and change the background between photos.");
      const shots = target.unsaved;
      fill(strip, shots.length ? shots.map((file) => unsavedPhoto(target, file, () => (release(), draw()))) : hint);
      add.textContent = shots.length ? `Add ${count(shots.length, "photo")}` : "Add photos";
      add.disabled = !shots.length;
    }

    async function start() {
      shutter.disabled = flip.hidden = true;
      fill(content, h("div.stage", {}, camera.video), strip, h("div.controls", {}, h("div", {}, flip), shutter, add));
      draw();
      if (!(await camera.start())) return;
      shutter.disabled = false;
      flip.hidden = !camera.hasOthers;
      shutter.focus();
    }

    queueMicrotask(start); // once the dialog is in the page
    return content;
  };

  const onHidden = () => document.hidden && camera.onLost("The camera was switched off when you left the page.");
  document.addEventListener("visibilitychange", onHidden);
  const chosen = await dialog(`Photos of ${target.name}`, build, "wide");
  document.removeEventListener("visibilitychange", onHidden);
  clearInterval(burst);
  camera.stop();
  return chosen;
}
