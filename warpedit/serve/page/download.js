import { request } from "./api.js";
import { dialog, problem, submitting } from "./dialogs.js";
import { fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { noun, state } from "./state.js";
import { complain, tell } from "./toasts.js";

const NO_UNKNOWN = "It always names a class, and never says “unknown”.";
const FORMATS = {
  image: [
    ["format=app", "For an app or a website", "One ONNX file that takes a photo’s pixels and gives the class, or “unknown” as it is set here."],
    ["format=app&int8=true", "For an app, smaller", "The same in 8-bit numbers. It is checked against the full model first."],
    ["format=stock", "For Python", `An ordinary model for the library that this one came from. ${NO_UNKNOWN}`],
    ["format=onnx", "Plain ONNX", `The network alone. You resize and normalise the photos. ${NO_UNKNOWN}`],
  ],
  text: [
    ["format=stock", "For Python", `An ordinary model for the library that this one came from. Load it as its README shows. ${NO_UNKNOWN}`],
    ["format=onnx", "ONNX", `For onnxruntime, with its tokenizer. ${NO_UNKNOWN}`],
  ],
};
const KEPT_MS = 60_000;

export const showDownload = () =>
  dialog("Download the model", (finish) => {
    const option = ([value, title, text], at) => {
      const radio = h("input", { type: "radio", name: "format", value, checked: !at, autofocus: !at });
      return h("label.option", {}, radio, h("span", {}, h("strong", {}, title), h("span.note", {}, text)));
    };
    const go = h("button.primary");
    const outcome = h("div");
    const ready = (isReady) => {
      go.disabled = !isReady;
      fill(go, isReady ? [icon("download"), "Download"] : [h("i.spinner"), "Building and checking…"]);
    };
    const start = async () => {
      ready(false);
      fill(outcome);
      try {
        tell(`Downloaded ${await download(form.elements.format.value)}`);
        finish();
      } catch (error) {
        if (form.isConnected) fill(outcome, problem(error.message));
        else complain(error.message);
        ready(true);
      }
    };
    const note = h("p.note", {}, "It runs without warpedit, and comes with instructions.");
    const form = h("form.stack", submitting(start), note, FORMATS[state.kind].map(option), outcome, h("div.actions", {}, go));
    ready(true);
    return form;
  });

async function download(query) {
  const response = await request(`export?${query}`);
  const [, name] = response.headers.get("Content-Disposition").match(/filename="(.*)"/);
  const href = URL.createObjectURL(await response.blob());
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEPT_MS);
  const unpooled = JSON.parse(response.headers.get("Warpedit-Unpooled"));
  if (unpooled) {
    const more = unpooled.count > unpooled.first.length ? `, and ${unpooled.count - unpooled.first.length} more` : "";
    complain(`Before you share it: this model can reveal roughly what a single ${noun()} was, for ${unpooled.first.join(", ")}${more}.`);
  }
  return name;
}
