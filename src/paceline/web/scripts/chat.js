// A chat with the chosen model: the conversation, and the box that adds to it.

import { button, fill, h, note } from "./dom.js";
import { Reply } from "./reply.js";

const HINT = "Each reply shows where its time went. Shift+Enter starts a new line.";
const AT_THE_END_PX = 8;

export class Chat {
  #messages = [];
  #answering = null; // what stops the reply that is on its way
  #follower;
  #log = h(".log", { role: "log", "aria-label": "Conversation", tabindex: 0 }, note(HINT));
  #system = h("textarea", { "aria-label": "System prompt", rows: 2 });
  #input = h("textarea", {
    "aria-label": "Message",
    placeholder: "Ask something",
    rows: 1,
    onkeydown: (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#send();
    },
  });
  #action = button("Send", () => (this.#answering ? this.#stop() : this.#send()), ".primary");
  #compose = h(".compose", {}, this.#input, this.#action);

  constructor(follower) {
    this.#follower = follower;
    const clear = button("Clear", () => this.#clear());
    this.element = h(
      "section.card.chat",
      { "aria-label": "Chat" },
      h("header", {}, h("h2", {}, "Chat"), follower.models.partnerChooser, clear),
      h("details", {}, h("summary", {}, "System prompt"), this.#system),
      this.#log,
      this.#compose,
    );
  }

  /** A server that only embeds or reranks has no chat. */
  refresh() {
    this.element.hidden = !this.#follower.models.partner;
  }

  async #send() {
    const content = this.#input.value.trimEnd();
    if (this.#answering || !content) return;
    const [earlier, question] = [this.#messages, { role: "user", content }];
    const instructions = this.#system.value.trim();
    const system = instructions ? [{ role: "system", content: instructions }] : [];
    const { all, partner } = this.#follower.models;
    const body = { model: partner?.id, messages: [...system, ...earlier, question] };
    // The conversation may go on with another model, so among several each reply names its own.
    const reply = new Reply((change) => this.#follow(change), all.length > 1 && body.model);
    if (!this.#log.querySelector(".message")) fill(this.#log);
    this.#log.append(h(".message.user", {}, content), reply.element);
    this.#log.scrollTop = this.#log.scrollHeight;
    this.#input.value = "";

    const { signal } = this.#setAnswering(new AbortController());
    await this.#follower.watch(reply.stream(body, signal));
    this.#setAnswering(null);
    if (!reply.element.isConnected) return; // it was cleared
    if (reply.text) earlier.push(question, { role: "assistant", content: reply.text });
    else this.#input.value ||= content;
  }

  #setAnswering(controller) {
    this.#log.ariaBusy = Boolean(controller);
    this.#action.textContent = controller ? "Stop" : "Send";
    return (this.#answering = controller);
  }

  /** Keeps the end in sight, unless the reader has scrolled away from it. */
  #follow(change) {
    const log = this.#log;
    const wasAtTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight <= AT_THE_END_PX;
    change();
    if (wasAtTheEnd) log.scrollTop = log.scrollHeight;
  }

  #stop() {
    this.#answering?.abort();
  }

  #clear() {
    this.#stop();
    this.#messages = [];
    fill(this.#log, note(HINT));
  }
}
