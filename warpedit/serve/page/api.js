// Requests to the server. Addresses are relative, so the page also works under a proxy's prefix.

const TOKEN = "warpedit-token";

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

export async function request(path, options = {}) {
  const headers = { ...options.headers, ...(hasToken() && { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Refusal("The server cannot be reached. Check that it is still running.", 0);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(body.error ?? `The server answered with status ${response.status}.`, response.status);
}

export const get = async (path) => (await request(path)).json();

export async function post(path, given) {
  const json = { headers: { "Content-Type": "application/json" }, body: JSON.stringify(given) };
  return (await request(path, { method: "POST", ...(given instanceof FormData ? { body: given } : json) })).json();
}

/** The body for files or sentences. Sentences go as JSON, because a form would rewrite their line ends. */
export function bodyOf(inputs, label) {
  if (typeof inputs[0] === "string") return { inputs, label };
  const form = new FormData();
  if (label !== undefined) form.append("label", label);
  for (const file of inputs) form.append("files", file);
  return form;
}
