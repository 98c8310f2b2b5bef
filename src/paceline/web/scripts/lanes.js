// The picture of a batch: a row for each request, and a column for each step.

import { fill, h } from "./dom.js";
import { requestButton } from "./request.js";
import { SteadyRows } from "./rows.js";
import { Row, STATES, isWork, search, statesOf } from "./timeline.js";
import { FAILURES, count, moment, plural, round, seconds } from "./words.js";

const MAX_ROWS = 160; // drawn at once, however long the run
const MAX_CELLS = 40; // with more steps than this, neighbours in one state are drawn as one bar

export const swatch = (state) => h(`span.swatch.${state}`, { "aria-hidden": "true" });

export function legend(run) {
  return h(
    "ul.legend",
    {},
    statesOf(run).map((state) => h("li", {}, swatch(state), STATES[state].label)),
    h("li", {}, h("span.event.preempted", {}, "✕"), "Preempted"),
    h("li", {}, h("span.event.finished", {}, "✓"), "Finished"),
  );
}

export class Lanes {
  #ticks = h(".ticks");
  #rows = h(".rows");
  #more = h("p.note.more");
  #cursor = h(".cursor");
  #future = h(".future");
  #shown = [];
  #followed = null;
  #steady;

  /** Without `onSeek` the picture is live: it has no cursor, and holds still under the pointer. */
  constructor(onSeek) {
    const overlay = h(".overlay", {}, onSeek && [this.#future, this.#cursor]);
    const onclick = (event) => {
      const box = overlay.getBoundingClientRect();
      const share = (event.clientX - box.left) / box.width;
      if (!onSeek || !event.detail) return;
      // A mark is wider than a step, so it knows its own.
      if (event.target.dataset.step) onSeek(Number(event.target.dataset.step));
      else if (share >= 0 && share <= 1) onSeek(this.#stepAt(share));
    };
    this.element = h(
      onSeek ? ".lanes.seekable" : ".lanes",
      { tabindex: 0, role: "group", "aria-label": "Requests by step" },
      h(".ruler", { "aria-hidden": "true" }, this.#ticks),
      h(".sheet", { onclick }, this.#rows, overlay),
      this.#more,
    );
    this.#steady = new SteadyRows(this.#rows, onSeek ? null : this.element);
  }

  get isHeld() {
    return this.#steady.isHeld;
  }

  /** Fixes the height and the width of names, so that they stay the same whoever is in view. */
  setSize(rows, letters) {
    this.element.style.setProperty("--letters", letters);
    this.element.style.setProperty("--rows", rows);
  }

  /** Draws steps `from` to `to`, inclusive. */
  draw(timeline, from, to, byTime) {
    const { steps } = timeline;
    const [start, end] = byTime ? [steps[from].start, steps[to].end] : [from, to + 1];
    const place = (value) => Math.min(1, Math.max(0, (value - start) / (end - start || 1)));
    const left = (index) => place(byTime ? steps[index].start : index);
    const right = (index) => place(byTime ? steps[index].end : index + 1);
    const view = (this.view = { steps, from, to, byTime, start, end, place, left, right });

    const present = timeline.rows.filter(
      (row) => row.first <= to && Math.max(row.first, row.last) >= from,
    );
    const byId = new Map(present.map((row) => [row.request.id, row]));
    const wanted = busiest(present, view).map((row) => row.request.id);
    this.#shown = this.#steady.order(wanted, MAX_ROWS).map((id) => {
      return { id, row: byId.get(id) ?? new Row({ id }), status: h("span.status.line") };
    });
    const draw = ({ id, row, status }) => [id, drawRow(timeline.run, row, status, view)];
    this.#steady.show(this.#shown.map(draw));
    fill(this.#ticks, ticks(view));
    const hidden = present.length - this.#shown.filter(({ id }) => byId.has(id)).length;
    fill(this.#more, hidden > 0 && `and ${plural(hidden, "more request")}`);
  }

  /** Moves the cursor to a step that is in view, and gives each row its state in it, or after it. */
  point(index, isOver = false) {
    Object.assign(this.#cursor.style, between(this.view.left(index), this.view.right(index)));
    Object.assign(this.#future.style, between(this.view.right(index), 1));
    for (const { row, status } of this.#shown) {
      const text = statusText(row, isOver ? index + 1 : index);
      if (status.textContent !== text) status.textContent = text;
    }
    if (this.isHeld) return;
    // Keep the oldest request that has not ended in sight, but leave a reader's scrolling alone.
    const oldest = this.#shown.findIndex(({ row }) => row.last >= index);
    const id = this.#shown[oldest]?.id;
    if (oldest >= 0 && id !== this.#followed) {
      this.element.scrollTop = this.#rows.children[Math.max(0, oldest - 2)].offsetTop;
    }
    this.#followed = id;
  }

  #stepAt(share) {
    const { from, to, right } = this.view;
    return from + search(to - from, (n) => right(from + n) > share);
  }
}

const between = (left, right) => ({ left: `${100 * left}%`, width: `${100 * (right - left)}%` });

/** If there are too many to draw, those that only wait are the first to be left out. */
function busiest(rows, { from, to }) {
  if (rows.length <= MAX_ROWS) return rows;
  const works = (row) => row.spans.some((s) => isWork(s.state) && s.from <= to && s.to >= from);
  const workersFirst = [...rows.filter(works), ...rows.filter((row) => !works(row))];
  const kept = new Set(workersFirst.slice(0, MAX_ROWS));
  return rows.filter((row) => kept.has(row));
}

function statusText(row, index) {
  const state = row.stateAt(index);
  if (state === "coming") return "";
  if (state === "failed") return FAILURES[row.request.failure] ?? "Failed";
  if (state === "finished") return row.request.arrival == null ? "Ended" : "Finished";
  return STATES[state].label + (row.finishedAt === index ? " ✓" : "");
}

function drawRow(run, row, status, view) {
  const { from, to, left, right } = view;
  const { arrival } = row.request;
  const inView = (index) => index !== null && index >= from && index <= to;
  const spans = row.spans
    .filter((span) => span.from <= to && span.to >= from)
    .map((span) => ({ ...span, from: Math.max(span.from, from), to: Math.min(span.to, to) }));
  const event = (kind, sign, index, at) =>
    h(`span.event.${kind}`, { style: { left: `${100 * at}%` }, "data-step": index }, sign);
  // On the clock, a request also waits for the step that was running when it arrived.
  const early = view.byTime && spans.length > 0 && view.place(arrival) < left(spans[0].from);
  const lane = h(
    ".lane",
    { role: "img", "aria-label": spans.slice(0, 12).map(describe).join("; ") || "in no step" },
    early && h(".bar.waiting", { style: between(view.place(arrival), left(spans[0].from)) }),
    spans.map((span) => bars(span, view)),
    row.preemptedAt.filter(inView).map((index) => event("preempted", "✕", index, left(index))),
    inView(row.finishedAt) && event("finished", "✓", row.finishedAt, right(row.finishedAt)),
  );
  return h(".row", {}, requestButton(row.request, run), lane, status);
}

function describe({ state, from, to }) {
  const steps =
    from === to ? `step ${count(from + 1)}` : `steps ${count(from + 1)} to ${count(to + 1)}`;
  return `${STATES[state].label} in ${steps}`;
}

function bars(span, { from, to, left, right }) {
  const { label, letter } = STATES[span.state];
  if (to - from >= MAX_CELLS) {
    const style = between(left(span.from), right(span.to));
    return h(`.bar.${span.state}`, { style, title: describe(span) });
  }
  return Array.from({ length: span.to - span.from + 1 }, (_, n) =>
    h(
      `.bar.cell.${span.state}`,
      { style: between(left(span.from + n), right(span.from + n)) },
      h("span.word", {}, label),
      h("span.letter", {}, letter),
    ),
  );
}

/** About five round numbers. Each step's is over its middle, and a time is where it falls. */
function ticks({ byTime, start, end, place }) {
  if (end <= start) return [];
  const rough = Math.max((end - start) / 6, byTime ? 0 : 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const stride = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil((byTime ? start : start + 1) / stride);
  const values = Array.from({ length: 7 }, (_, n) => (first + n) * stride).filter((v) => v <= end);
  const time = (value) =>
    value < 10 ? seconds(value, round) : moment(value).replace(/\.?0+ /, " ");
  return values.map((value) => {
    const style = { left: `${100 * place(byTime ? value : value - 0.5)}%` };
    return h("span", { style }, byTime ? time(value) : count(value));
  });
}
