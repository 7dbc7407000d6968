// The input that is being tried: a photo, the camera's frames, or a sentence as it is typed.

import { Answer } from "./answer.js";
import { post } from "./api.js";
import { Camera } from "./camera.js";
import { problem } from "./dialogs.js";
import { button, fill, h, iconButton } from "./dom.js";
import { acceptDrops, chooseFiles, isText, mayBePhoto } from "./files.js";
import { icon } from "./icons.js";
import { session, state, subscribe } from "./state.js";
import { unknownControl } from "./unknown.js";

const FRAME_MS = 250;
const TYPING_MS = 200;

export function mountTester(root) {
  const answer = new Answer();
  let latest = [null];
  let asked = 0;
  let answered = session();

  async function ask(given, isLive = false) {
    const ticket = ++asked;
    latest = [given, isLive];
    if (!given || !state.totals.classes) return answer.clear();
    try {
      const [result] = await post("predict?top=5&explain=3", bodyOf(given));
      if (ticket === asked) answer.show(result, given, isLive);
    } catch (error) {
      if (ticket !== asked) return;
      answer.fail(error.message);
      answered = null; // ask again once the server has something new to say
    }
  }

  subscribe(() => {
    if (session() === answered) return;
    answered = session();
    ask(...latest);
  });
  const actions = h("div.tools");
  const panel = h("div.card.tester");
  const source = state.kind === "text" ? typing(ask) : looking(ask, panel, actions);
  fill(panel, h("div.scroller", {}, source, answer.element), unknownControl());
  fill(root, h("div.heading", {}, h("h2", {}, "Try it"), actions), panel);
  answer.clear();
}

/** A sentence goes as JSON, because a form would rewrite its line ends. */
function bodyOf(input) {
  if (isText(input)) return { inputs: [input] };
  const form = new FormData();
  form.append("files", input);
  return form;
}

function typing(ask) {
  let timer;
  const field = h("textarea.question", {
    rows: 3,
    placeholder: "Type a sentence to see its class",
    "aria-label": "A sentence to try",
    oninput: () => {
      clearTimeout(timer);
      timer = setTimeout(() => ask(field.value.trim()), TYPING_MS);
    },
  });
  return field;
}

function looking(ask, panel, actions) {
  const stage = h("div.stage");
  const camera = new Camera((reason) => (rest(), fill(stage, problem(reason))));
  let turn = 0;
  let address = null;

  const choose = async () => show(await chooseFiles(false));

  function rest() {
    turn += 1;
    camera.stop();
    URL.revokeObjectURL(address);
    ask(null);
    fill(stage, h("p.dropzone", { onclick: choose }, icon("photo"), "Choose a photo, drop one here, or use the camera"));
    drawActions(false);
  }

  function drawActions(isLive) {
    fill(
      actions,
      isLive && camera.hasOthers && iconButton("flip", "Switch camera", () => camera.flip()),
      button("plain", "photo", "Photo", choose),
      button("plain", "camera", "Live camera", isLive ? rest : watch, { "aria-pressed": isLive }),
    );
  }

  function show(files) {
    const file = files.find(mayBePhoto) ?? files[0];
    if (!file) return;
    rest();
    address = URL.createObjectURL(file);
    const unshown = () => image.isConnected && fill(stage, h("p.dropzone", {}, icon("photo"), `This browser cannot show ${file.name}`));
    const image = h("img", { src: address, alt: `The photo being tried, ${file.name}`, onerror: unshown });
    fill(stage, h("img.glow", { src: address, alt: "" }), image);
    ask(file);
  }

  async function watch() {
    rest();
    const mine = turn;
    fill(stage, camera.video, h("span.live", {}, "Live"));
    drawActions(true);
    if (!(await camera.start())) return;
    drawActions(true);
    while (mine === turn) {
      if (document.hidden || !stage.offsetParent) return rest(); // the user has left it
      const frame = !document.querySelector("dialog") && (await camera.photo());
      if (frame && mine === turn) await ask(frame, true);
      await new Promise((resolve) => setTimeout(resolve, FRAME_MS));
    }
  }

  acceptDrops(panel, show);
  addEventListener("paste", ({ clipboardData: { files } }) => {
    if (files.length && (state.read_only || !document.activeElement.closest(".class"))) show([...files]);
  });
  document.addEventListener("visibilitychange", () => document.hidden && stage.contains(camera.video) && rest());
  rest();
  return stage;
}
