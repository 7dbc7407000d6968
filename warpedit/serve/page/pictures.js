// Thumbnails. They are fetched, because an <img> cannot send the token.

import { request } from "./api.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { state } from "./state.js";

const requests = new Map();
const addresses = new Map();

/** An example's picture, or its file's name where the server keeps none. */
export function picture({ id, source }) {
  const stand = () => h("span.nameplate", {}, icon("photo"), h("small", {}, source?.split(/[\\/]/).at(-1) ?? id));
  if (!state.thumbnails.has(id)) return stand();
  const image = h("img", { alt: "", draggable: false, src: addresses.get(id) });
  if (addresses.has(id)) return image;
  if (!requests.has(id)) requests.set(id, load(id));
  requests.get(id).then(
    () => (image.src = addresses.get(id)),
    () => (requests.delete(id), image.replaceWith(stand())),
  );
  return image;
}

async function load(id) {
  addresses.set(id, URL.createObjectURL(await (await request(`page/thumbnails/${id}`)).blob()));
}
