// Where one request's time went, and the table from which one is chosen.

import { button, factTable, fill, h, note, stack, table } from "./dom.js";
import { timeBar, timingBar } from "./gauges.js";
import { call, isLive } from "./server.js";
import { FAILURES, count, moment, seconds, shortName } from "./words.js";

/** The request's name, which opens its details. */
export function requestButton(request, run) {
  const { id } = request;
  const onclick = () => showRequest(request, run);
  return h("button.name", { type: "button", title: id, "data-key": id, onclick }, shortName(id));
}

export function requestTable(requests, run) {
  const row = (request) => [
    requestButton(request, run),
    outcome(request),
    count(request.prompt_tokens),
    count(request.output_tokens),
    ...[request.wait, request.ttft, request.latency].map((time) => seconds(time)),
  ];
  const headings = ["Request", "State", "Prompt", "Answer", "Wait", "First token", "Latency"];
  return table(headings, requests.map(row));
}

function outcome({ failure, wait, ttft, latency }) {
  if (failure) return FAILURES[failure] ?? failure;
  if (latency != null) return "Finished";
  return wait == null ? "Waiting" : ttft == null ? "Prefill" : "Decode";
}

/** A live server knows more than a run file does, so it is asked if `run` is its own. */
async function showRequest(request, run) {
  const body = stack(details(request));
  const close = button("Close", () => dialog.close());
  const dialog = h(
    "dialog",
    {
      "aria-label": "Where its time went",
      onclose: () => dialog.remove(),
      onclick: (event) => event.target === dialog && dialog.close(),
    },
    stack(h("header.split", {}, h("h2", {}, request.id), close), body),
  );
  document.body.append(dialog);
  dialog.showModal();
  if (run.source !== "live" || !isLive() || request.failure === "queue_full") return;
  try {
    const told = await (await call(`requests/${encodeURIComponent(request.id)}`)).json();
    fill(body, h("p", {}, told.story), details(told.request, told.timing));
  } catch (error) {
    body.append(note(error.message));
  }
}

function details(request, timing) {
  const cached = request.cached_tokens ? `, ${count(request.cached_tokens)} cached` : "";
  const facts = [
    ["State", request.prompt_tokens != null && outcome(request)],
    ["Arrived at", request.arrival != null && moment(request.arrival)],
    ["Prompt tokens", request.prompt_tokens && count(request.prompt_tokens) + cached],
    ["Answer tokens", request.output_tokens != null && count(request.output_tokens)],
    [
      "Draft tokens",
      request.drafted_tokens &&
        `${count(request.drafted_tokens)}, ${count(request.accepted_tokens)} accepted`,
    ],
    ["First token", request.ttft != null && seconds(request.ttft)],
    ["Largest gap", request.max_gap != null && seconds(request.max_gap)],
    ["Latency", request.latency != null && seconds(request.latency)],
    ["Held longest by", request.waited_for?.replace("_", " ")],
    ["Preemptions", request.preemptions && count(request.preemptions)],
    ["Tier", request.service_tier === "flex" && "background"],
  ];
  const bar = timing ? timingBar(timing) : request.latency != null && recordBar(request);
  return [bar, factTable(facts)];
}

function recordBar({ wait, inference, paused, ttft, latency }) {
  if (wait == null || inference == null) {
    return timeBar([
      ["waiting", "Until the first token", ttft],
      ["decode", ttft == null ? "Whole reply" : "Answering", latency - (ttft ?? 0)],
    ]);
  }
  const other = latency - wait - inference - (paused ?? 0);
  return timeBar([
    ["waiting", "Queue", wait],
    ["decode", "Inference", inference],
    ["paused", "Paused", paused || null],
    ["other", "Other", other > 1e-6 ? other : null],
  ]);
}
