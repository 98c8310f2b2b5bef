// Talks to the server that sent the page, and asks for its API key if it has one.

import { h, note } from "./dom.js";

const STORED = "paceline-key"; // in session storage, so it is gone when the tab closes

let served = {};
let asking = null;

export const connect = (description) => (served = description);
export const isLive = () => Boolean(served.live);

/** A GET, or with `body` a POST. Throws the server's own words if it refuses. */
export async function call(path, body, signal) {
  if (served.needs_key && !sessionStorage.getItem(STORED)) await askForKey();
  for (;;) {
    const key = served.needs_key ? sessionStorage.getItem(STORED) : null;
    const headers = { "Content-Type": "application/json" };
    // A header holds bytes, and the server reads them as UTF-8.
    if (key)
      headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
    const response = await fetch(path, options).catch((error) => {
      throw signal?.aborted ? error : new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const refusal = await response.json().catch(() => null);
      throw new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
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
