// One reply in the chat: it streams from the public API, and ends with where its time went.

import { fill, h, note } from "./dom.js";
import { timingBar } from "./gauges.js";
import { addCopyButtons, showMarkdown } from "./markdown.js";
import { requestButton, stories } from "./request.js";
import { call } from "./server.js";
import { plural, seconds, withShortNames } from "./words.js";

const REDRAW_MS = 50;
const REDRAW_SHARE = 0.1; // of a core, which the browser may be sharing with the model
const PATIENCE_MS = 1000; // before a reply that has not begun asks why
const CUT = "Cut short: the conversation has filled the model's context. Clear it to go on.";

export class Reply {
  text = "";
  #thoughts = "";
  #id = null;
  #isWaiting = true;
  #timer = null;
  #redrawMs = REDRAW_MS;
  #answer = h(".markdown");
  #thought = h(".markdown");
  #folded = h(
    "details",
    { hidden: true, ontoggle: () => this.#drawThoughts() },
    h("summary", {}, "Thoughts"),
    this.#thought,
  );
  #footer = h(".timing", {}, note("Waiting for the first token…"));
  #change;

  /** `change` is given each function that alters the reply's height, and must call it. */
  constructor(change, author) {
    this.#change = change;
    const parts = [author && note(author), this.#folded, this.#answer, this.#footer];
    this.element = h(".message.assistant", {}, parts);
  }

  /** Ends when the reply does, however it does. */
  async stream(request, signal) {
    const body = { ...request, stream: true, stream_options: { include_usage: true } };
    let [last, finish] = [null, null];
    try {
      const response = await call("v1/chat/completions", body, signal);
      this.#id = response.headers.get("X-Request-Id");
      setTimeout(() => this.#explainTheWait(), PATIENCE_MS);
      for await (last of chunks(response)) {
        const { delta, finish_reason } = last.choices[0] ?? {};
        this.#isWaiting = false;
        finish = finish_reason ?? finish;
        this.text += delta?.content ?? "";
        this.#thoughts += delta?.reasoning ?? "";
        this.#timer ??= setTimeout(() => this.#draw(), this.#redrawMs);
      }
      if (!last?.timing) throw new Error("The server stopped in the middle of this reply.");
      const cut = finish === "length" && h("p.bad", {}, CUT);
      this.#end(cut, this.#timing(last.timing, last.usage.completion_tokens));
    } catch (error) {
      const why = signal.aborted ? note("Stopped.") : h("p.bad", {}, error.message);
      this.#end(why);
      if (this.#id) this.#askForTiming(why);
    }
  }

  async #explainTheWait() {
    for await (const { story } of stories(this.#id, () => this.#isWaiting)) {
      if (story) this.#setFooter(note(withShortNames(story)));
    }
  }

  /** A stream that was broken off brings no timing, but the server remembers it. */
  async #askForTiming(why) {
    for await (const told of stories(this.#id, () => this.element.isConnected)) {
      if (told.error) return;
      if (told.timing) this.#setFooter(why, this.#timing(told.timing, told.request.output_tokens));
    }
  }

  #draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const began = performance.now();
    this.#change(() => {
      this.#drawThoughts();
      showMarkdown(this.#answer, this.text);
      fill(this.#footer, !this.text && this.#thoughts && note("Thinking…"));
    });
    this.#redrawMs = Math.max(REDRAW_MS, (performance.now() - began) / REDRAW_SHARE);
  }

  #drawThoughts() {
    this.#folded.hidden = !this.#thoughts;
    if (this.#folded.open) showMarkdown(this.#thought, this.#thoughts);
  }

  #end(...footer) {
    this.#isWaiting = false;
    this.#draw();
    addCopyButtons(this.#answer);
    this.#setFooter(footer);
  }

  #setFooter(...parts) {
    this.#change(() => fill(this.#footer, parts));
  }

  #timing(timing, tokens) {
    const [first, total] = [timing.ttft_ms, timing.total_ms].map((ms) => seconds(ms / 1000));
    const name = requestButton({ id: this.#id }, { source: "live" });
    const start = timing.ttft_ms != null && `first token in ${first}, `;
    return [timingBar(timing), note(name, " ", start, `${plural(tokens, "token")} in ${total}`)];
  }
}

/** The last chunk has the usage and the timing. A broken connection just ends them. */
async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let unread = "";
  for (let piece = await read(); !piece.done; piece = await read()) {
    const events = (unread + piece.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: {"))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
