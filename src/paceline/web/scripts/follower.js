// Follows the server for the tab that is open: which launch it is, its models, whether it answers.

import { h } from "./dom.js";
import { Models } from "./models.js";
import { isAskingForKey, read } from "./server.js";
import { count } from "./words.js";

const SILENCE_MS = 3000;
// The least time between polls, and the share of a server's core that answering them may take.
const USUAL = { leastMs: 1000, share: 0.005 };
const WATCHING = { leastMs: 300, share: 0.05 }; // while the page's own reply or burst is running

export class Follower {
  warning = h("p.problem.alarm", { role: "alert" });
  models = new Models(() => this.wake());
  #view = null;
  #watching = 0;
  #polling = false;
  #timer = null;

  constructor() {
    document.addEventListener("visibilitychange", () => this.wake());
  }

  /**
   * Each poll calls `view.refresh(launch, model)`, which gives the milliseconds that its own
   * request cost the server. A view without that method is not polled for.
   */
  follow(view) {
    this.#view = view.refresh ? view : null;
    this.models.chooser.hidden = this.warning.hidden = !this.#view;
    this.wake();
  }

  /** Polls soon, after any poll that is on its way. Polling stops when nobody can see it. */
  wake(ms = 0) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => (this.#polling ? this.wake(100) : this.#poll()), ms);
  }

  /** Polls more often until the promise `work` is settled. */
  async watch(work) {
    this.#watching++;
    this.wake(WATCHING.leastMs / 2);
    try {
      return await work;
    } finally {
      this.#watching--;
      this.wake();
    }
  }

  async #poll() {
    const view = this.#view;
    if (document.hidden || !view) return;
    [this.#polling, this.#timer] = [true, null];
    // A frozen server still accepts connections, so its silence is the only sign.
    let [silentMs, costMs] = [0, 0];
    const alarm = setInterval(() => {
      silentMs = isAskingForKey() ? 0 : silentMs + 1000;
      if (silentMs < SILENCE_MS) return;
      this.#warn(`The server has not answered for ${count(silentMs / 1000)} s.`, true);
    }, 1000);
    try {
      const { launch, trouble, models } = (await read("ui/server")).body;
      this.models.update(models);
      costMs = await view.refresh(launch, this.models.shown);
      this.#warn(trouble ?? "", false);
    } catch (error) {
      this.#warn(error.message, true);
    }
    clearInterval(alarm);
    this.#polling = false;
    if (this.#timer) return; // it was woken meanwhile
    const pace = this.#watching ? WATCHING : USUAL;
    this.wake(Math.max(pace.leastMs, costMs / pace.share));
  }

  #warn(problem, isStale) {
    document.body.classList.toggle("stale", isStale);
    const text = isStale ? `${problem} What is shown is out of date.` : problem;
    if (this.warning.textContent !== text) this.warning.textContent = text;
  }
}
