// Where one request's time went, and the table from which one is chosen.

import { withOptions } from "./about.js";
import { button, factTable, fill, h, note, stack, table, tableRow } from "./dom.js";
import { timeBar, timingBar, waits } from "./gauges.js";
import { SteadyRows } from "./rows.js";
import { isLive, read } from "./server.js";
import { FAILURES, count, moment, seconds, shortName, withShortNames } from "./words.js";

const HEADINGS = ["Request", "State", "Prompt", "Answer", "Wait", "First token", "Latency"];
const ASK_AGAIN_MS = 500;

/** The request's name, which opens its details. */
export function requestButton(request, run) {
  const { id } = request;
  const onclick = () => showRequest(request, run);
  return h("button.name", { type: "button", title: id, "data-key": id, onclick }, shortName(id));
}

export function requestTable(requests, run) {
  const rows = requests.map((request) => cells(request, run));
  return h(".requests", {}, table(HEADINGS, rows));
}

/** The same table for a live server's newest requests. It always has the height of `most`. */
export class RequestList {
  element = h(".requests.newest", {}, table(HEADINGS, []));
  #rows = new SteadyRows(this.element.querySelector("tbody"), this.element);
  #shown = new Map();
  #most;

  constructor(most) {
    this.#most = most;
    this.element.style.setProperty("--rows", most);
  }

  get isHeld() {
    return this.#rows.isHeld;
  }

  show(run) {
    const newest = [...run.requests, ...run.open].sort((a, b) => b.arrival - a.arrival);
    const known = new Map(newest.map((request) => [request.id, request]));
    const ids = this.#rows.order(known.keys(), this.#most);
    this.#shown = new Map(ids.map((id) => [id, known.get(id) ?? this.#shown.get(id)]));
    this.#rows.show(ids.map((id) => [id, tableRow(cells(this.#shown.get(id), run))]));
  }
}

function cells(request, run) {
  return [
    requestButton(request, run),
    outcome(request),
    ...[request.prompt_tokens, request.output_tokens].map((n) => count(n || null)),
    ...[request.wait, request.ttft, request.latency].map((time) => seconds(time)),
  ];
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
  // Until it ends, its story and its figures change.
  const problem = h("p.bad");
  body.after(problem);
  for await (const told of stories(request.id, () => dialog.open)) {
    fill(problem, told.error?.message);
    if (told.error?.status === 404) return;
    if (told.error) continue;
    const story = h("p.told", {}, withOptions(withShortNames(told.story)));
    fill(body, story, details(told.request, told.timing));
  }
}

/** What the server tells of a request, or else `{error}`, again and again until it has ended. */
export async function* stories(id, isWanted) {
  while (isWanted()) {
    const told = await read(`requests/${encodeURIComponent(id)}`).then(
      ({ body }) => body,
      (error) => ({ error }),
    );
    if (isWanted()) yield told;
    if (told.timing) return;
    await new Promise((resolve) => setTimeout(resolve, ASK_AGAIN_MS));
  }
}

function details(request, timing) {
  const cached = request.cached_tokens ? `, ${count(request.cached_tokens)} cached` : "";
  const drafts = `${count(request.drafted_tokens)}, ${count(request.accepted_tokens)} accepted`;
  const facts = [
    ["State", request.prompt_tokens != null && outcome(request)],
    ["Arrived at", request.arrival != null && moment(request.arrival)],
    ["Prompt tokens", request.prompt_tokens && count(request.prompt_tokens) + cached],
    ["Answer tokens", request.output_tokens && count(request.output_tokens)],
    ["Draft tokens", !timing && request.drafted_tokens && drafts],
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

function recordBar({ wait, inference, paused, loading, other_models, ttft, latency }) {
  if (wait == null || inference == null) {
    return timeBar([
      ["waiting", "Until the first token", ttft],
      ["decode", ttft == null ? "Whole reply" : "Answering", latency - (ttft ?? 0)],
    ]);
  }
  const other = latency - wait - inference - (paused ?? 0);
  return timeBar([
    ...waits(wait, paused ?? 0, loading ?? 0, other_models ?? 0),
    ["decode", "Inference", inference],
    ["other", "Other", other > 1e-6 ? other : null],
  ]);
}
