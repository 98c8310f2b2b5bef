// Talks to the server that sent the page, and asks for its API key if it has one.

import { h, note } from "./dom.js";

const STORED = "paceline-key"; // in session storage, so it is gone when the tab closes
const GIVE_UP_MS = 60_000; // on a GET, whose connection may have died without a word
const UNREACHABLE = "The server cannot be reached.";

let served = {};
let asking = null;

export const connect = (description) => (served = description);
export const isLive = () => Boolean(served.live);
export const isAskingForKey = () => Boolean(asking);
export const forModel = (path, { id }) => `${path}?${new URLSearchParams({ model: id })}`;

/** A GET's JSON, and the CPU time that the server says it took. */
export async function read(path) {
  const response = await call(path);
  const costMs = Number(/dur=([\d.]+)/.exec(response.headers.get("Server-Timing"))?.[1] ?? 0);
  const body = await response.json().catch(() => Promise.reject(new Error(UNREACHABLE)));
  return { body, costMs };
}

/** A GET, or with `body` a POST. Throws the server's own words if it refuses. */
export async function call(path, body, signal) {
  if (served.needs_key && !sessionStorage.getItem(STORED)) await askForKey();
  for (;;) {
    const key = served.needs_key ? sessionStorage.getItem(STORED) : null;
    const headers = { "Content-Type": "application/json" };
    // A header holds bytes, and the server reads them as UTF-8.
    if (key)
      headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const options = body
      ? { method: "POST", body: JSON.stringify(body), headers, signal }
      : { headers, signal: AbortSignal.timeout(GIVE_UP_MS) };
    const response = await fetch(path, options).catch((error) => {
      throw signal?.aborted ? error : new Error(UNREACHABLE);
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const refusal = await response.json().catch(() => null);
      const message = refusal?.error?.message ?? `The server answered ${response.status}.`;
      throw Object.assign(new Error(message), { status: response.status });
    }
    served.needs_key = true; // it may have been started again, with one
    await askForKey(key && "That is not this server's key.");
  }
}

/** However many calls need the key, it is asked for once. */
function askForKey(problem) {
  asking ??= new Promise((resolve) => {
    const input = h("input", { type: "password", required: true, autocomplete: "off" });
    const onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(STORED, input.value.trim());
      dialog.remove();
      asking = null;
      resolve();
    };
    const dialog = h(
      "dialog",
      { "aria-label": "Sign in", onclose: () => dialog.isConnected && dialog.showModal() },
      h(
        "form.stack",
        { onsubmit },
        h("h2", {}, "This server needs its key"),
        note(
          "It is the value of --api-key or PACELINE_API_KEY, and is kept until this tab closes.",
        ),
        h("label.field", {}, "API key", input),
        problem && h("p.bad", { role: "alert" }, problem),
        h("button.primary", {}, "Open"),
      ),
    );
    document.body.append(dialog);
    dialog.showModal();
  });
  return asking;
}
