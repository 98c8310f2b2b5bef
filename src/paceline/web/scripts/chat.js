// A chat with the model through the public API, with each reply's timing under it.

import { button, card, fill, h, note } from "./dom.js";
import { timingBar } from "./gauges.js";
import { requestButton } from "./request.js";
import { call } from "./server.js";
import { plural, seconds } from "./words.js";

/** `watch` is given a promise for each reply, so that the page can look more often meanwhile. */
export function chat(watch) {
  let messages = [];
  let answering = null;
  const hint = () => note("Ask something. Each reply shows where its time went.");
  const log = h(".log", { role: "log", "aria-label": "Conversation", tabindex: 0 }, hint());
  const input = h("input", {
    type: "text",
    "aria-label": "Message",
    placeholder: "Name three rivers.",
  });
  const send = h("button.primary", {}, "Send");

  const onsubmit = async (event) => {
    event.preventDefault();
    if (answering) return;
    const question = { role: "user", content: input.value.trim() || input.placeholder };
    const [text, footer] = [h("p"), h(".timing")];
    const thought = h("p");
    const folded = h("details", { hidden: true }, h("summary", {}, "Thoughts"), thought);
    const reply = h(".message.assistant", {}, folded, text, footer);
    if (!messages.length) fill(log);
    log.append(h(".message.user", {}, question.content), reply);
    input.value = "";
    answering = new AbortController();
    [log.ariaBusy, send.disabled] = [true, true];
    const follow = () => (log.scrollTop = log.scrollHeight);
    const write = ({ content, reasoning }) => {
      folded.hidden &&= !reasoning;
      thought.append(reasoning ?? "");
      text.append(content ?? "");
      follow();
    };
    try {
      const last = await watch(answer([...messages, question], write, answering.signal));
      messages = [...messages, question, { role: "assistant", content: text.textContent }];
      fill(footer, timing(last));
    } catch (error) {
      fill(footer, h("p.bad", {}, error.message));
      input.value ||= answering.signal.aborted ? "" : question.content;
    }
    answering = null;
    [log.ariaBusy, send.disabled] = [false, false];
    follow();
  };
  const clear = () => {
    answering?.abort();
    messages = [];
    fill(log, hint());
  };
  const form = h("form.compose", { onsubmit }, input, send, button("Clear", clear));
  return card("Try the model", log, form);
}

/** Streams an answer to `write`, and gives the last chunk, which has the usage and the timing. */
async function answer(messages, write, signal) {
  const body = {
    messages,
    stream: true,
    stream_options: { include_usage: true },
  };
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [unread, last] = ["", null];
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: {"))) {
      last = JSON.parse(event.slice("data: ".length));
      if (last.error) throw new Error(last.error.message);
      write(last.choices[0]?.delta ?? {});
    }
  }
  if (!last?.timing) throw new Error("The answer was cut short.");
  return last;
}

function timing({ id, usage, timing }) {
  const [first, total] = [timing.ttft_ms, timing.total_ms].map((ms) => seconds(ms / 1000));
  return [
    timingBar(timing),
    note(
      requestButton({ id }, { source: "live" }),
      ` first token in ${first}, ${plural(usage.completion_tokens, "token")} in ${total}`,
    ),
  ];
}
