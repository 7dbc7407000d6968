// Requests to the server. Addresses are relative, so the page also works under a proxy's prefix.

const TOKEN = "warpedit-token";
const ARGUMENT = /`[a-z_]+(=[^`]*)?`|(^|\s)--[a-z]|\bDATA\b/;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const UNREACHABLE = "The server cannot be reached. Check that it is still running.";

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

export async function request(path, options = {}) {
  const headers = { ...options.headers, ...(hasToken() && { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Refusal(UNREACHABLE, 0);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(plainly(body.error ?? `The server answered with status ${response.status}.`), response.status);
}

/** An array in `query` repeats its name. */
export async function get(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((one) => [name, one]));
  return (await request(pairs.length ? `${path}?${new URLSearchParams(pairs)}` : path)).json();
}

export async function post(path, given) {
  const json = { headers: { "Content-Type": "application/json" }, body: JSON.stringify(given) };
  return (await request(path, { method: "POST", ...(given instanceof FormData ? { body: given } : json) })).json();
}

/** The form that the page's own routes take. The arguments go as a file, since a field would have its line ends rewritten. */
export function pageForm(given, files) {
  const form = new FormData();
  form.append("arguments", new Blob([JSON.stringify(given)]), "arguments.json");
  for (const file of files) form.append("files", file);
  return form;
}

/** A message without the advice that only a program or a command could follow. Indented lines list the user's inputs. */
export function plainly(message) {
  const [text, ...listed] = message.split("\n");
  const [cause, ...advice] = text.split(/(?<=\.) (?=[A-Z])/);
  const kept = [cause.replaceAll(/`([a-z_]+)`/g, "$1"), ...advice.filter((sentence) => !ARGUMENT.test(sentence))].join(" ");
  return [listed.length ? kept.replace(/\.$/, ":") : kept, ...listed].join("\n");
}
