// Turns a run's steps into a row for each request: what it was doing in every step of its life.
// Nothing is scheduled here. A step lists who ran, and the rest follows from who did not.

import { shortName } from "./words.js";

export const STATES = {
  waiting: { label: "Waiting", letter: "W" },
  prefill: { label: "Prefill", letter: "P" },
  decode: { label: "Decode", letter: "D" },
  paused: { label: "Paused", letter: "‖" },
  recompute: { label: "Recompute", letter: "R" },
  held: { label: "Held", letter: "H" }, // answered, but a static batch ends together
};

export const statesOf = (run) =>
  Object.keys(STATES).filter((state) => state !== "held" || run.settings.policy === "static");

export const SAME_MOMENT = 5e-6; // a live server rounds its times to the microsecond

/** The first index in [0, length) for which `isPast` holds, or `length`. */
export function search(length, isPast) {
  let [low, high] = [0, length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isPast(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

export class Row {
  spans = []; // {state, from, to}, in order and with no gaps, from step `first` to step `last`
  preemptedAt = [];
  finishedAt = null;
  first = 0;
  last = -1;

  constructor(request, isOpen = false) {
    Object.assign(this, { request, isOpen, name: shortName(request.id) });
  }

  /** One of STATES, or "coming" before its life, or "finished" or "failed" after it. */
  stateAt(index) {
    if (index < this.first) return "coming";
    if (index > this.last) return this.request.failure ? "failed" : "finished";
    return this.spans[search(this.spans.length, (n) => this.spans[n].to >= index)].state;
  }

  ran(index, state) {
    const span = this.spans.at(-1);
    if (span?.to === index) return; // it has several sequences in this step
    if (span?.to === index - 1 && span.state === state) {
      span.to = index;
      return;
    }
    if (span?.to < index - 1)
      this.spans.push({ state: "paused", from: span.to + 1, to: index - 1 });
    this.spans.push({ state, from: index, to: index });
  }

  /** Adds the steps before its first and after its last. False if it is not in these steps. */
  close(steps) {
    const { spans, request } = this;
    const arrived = search(steps.length, (n) => steps[n].start >= request.arrival - SAME_MOMENT);
    if (!spans.length && !this.isOpen && this.finishedAt === null) {
      this.first = Math.min(arrived, steps.length - 1);
      this.last = this.first - 1;
      return Boolean(request.failure) && request.arrival >= steps[0].start;
    }
    this.first = Math.min(arrived, spans[0]?.from ?? arrived);
    this.last = this.finishedAt ?? (this.isOpen ? steps.length - 1 : spans.at(-1).to);
    // A live server's steps may begin in the middle of a request's life.
    const began = request.wait == null ? Infinity : request.arrival + request.wait;
    const state = began < steps[0].start - SAME_MOMENT ? "paused" : "waiting";
    const before = (spans[0]?.from ?? this.last + 1) - 1;
    if (before >= this.first) spans.unshift({ state, from: this.first, to: before });
    const after = (spans.at(-1)?.to ?? this.last) + 1;
    if (after <= this.last) {
      const state = this.finishedAt === null ? "paused" : "held";
      spans.push({ state, from: after, to: this.last });
    }
    return true;
  }
}

/** `run` must have at least one step. */
export function timelineOf(run) {
  const { steps } = run;
  const byId = new Map(run.requests.map((request) => [request.id, new Row(request)]));
  for (const request of run.open ?? []) byId.set(request.id, new Row(request, true));
  steps.forEach((step, index) => {
    const row = (id) => {
      // A live server can remember a step for longer than it remembers the requests in it.
      if (!byId.has(id)) byId.set(id, new Row({ id, arrival: step.start }));
      return byId.get(id);
    };
    for (const id of step.preempted) row(id).preemptedAt.push(index);
    for (const each of Object.keys(step.prefill).map(row)) {
      each.ran(index, each.preemptedAt.length ? "recompute" : "prefill");
    }
    for (const id of step.decode) row(id).ran(index, "decode");
    for (const id of step.finished) row(id).finishedAt = index;
  });
  const rows = [...byId.values()].filter((row) => row.close(steps));
  rows.sort((a, b) => a.request.arrival - b.request.arrival);
  return { run, steps, rows };
}

/** The steps in which each kind of thing happens, in order. */
export function eventsOf({ rows }) {
  const joins = ({ spans }) => spans.find((span) => span.state === "prefill")?.from ?? [];
  const resumes = ({ spans, preemptedAt }) =>
    preemptedAt.flatMap((at) => spans.find((s) => s.from >= at && isWork(s.state))?.from ?? []);
  const steps = (...kinds) => {
    const all = kinds.flatMap((kind) => rows.flatMap(kind));
    return [...new Set(all)].sort((a, b) => a - b);
  };
  const preemptions = (row) => row.preemptedAt;
  const finishes = (row) => row.finishedAt ?? [];
  return {
    event: steps(joins, preemptions, resumes, finishes),
    start: steps(joins),
    preemption: steps(preemptions),
    finish: steps(finishes),
  };
}

/** The rows in each state during one step, and those that have ended once it is over. */
export function snapshot({ rows }, index) {
  const groups = Object.fromEntries(Object.keys(STATES).map((state) => [state, []]));
  Object.assign(groups, { batch: [], preempted: [], finishing: [], finished: [], failed: [] });
  for (const row of rows) {
    const state = row.stateAt(index);
    if (state === "coming") continue;
    groups[state].push(row);
    if (isWork(state)) groups.batch.push(row);
    if (row.preemptedAt.includes(index)) groups.preempted.push(row);
    if (row.finishedAt === index) groups.finishing.push(row);
  }
  return groups;
}

export const isWork = (state) => state === "prefill" || state === "decode" || state === "recompute";
