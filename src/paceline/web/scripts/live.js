// The server as it is now, from polling GET /run.

import { diagnosis, sourceBadge, targets } from "./about.js";
import { Chart } from "./chart.js";
import { chat } from "./chat.js";
import { button, card, columns, fill, h, note, stack, tiles } from "./dom.js";
import { AMOUNT, chartRow } from "./figures.js";
import { occupancy, queueAgainstInference, tile } from "./gauges.js";
import { Lanes, legend } from "./lanes.js";
import { batchText } from "./narration.js";
import { requestTable } from "./request.js";
import { overTime } from "./series.js";
import { call } from "./server.js";
import { snapshot, timelineOf } from "./timeline.js";
import { LIMITS, count, figure, seconds } from "./words.js";

const WINDOW_SECONDS = 60;
const RATE_SECONDS = 5;
const STEPS = 120;
const ROWS = 12;
const NOTHING_YET = "Nothing has run in the last minute. Send a burst to see batching.";
// The least time between polls, and the share of a server's core that answering them may take.
const USUAL = { leastMs: 1000, share: 0.005 };
const WATCHING = { leastMs: 300, share: 0.05 }; // while the page's own reply or burst is running

export class Live {
  #title = h("header.title");
  #problem = h("p.problem", { role: "alert" });
  #tiles = tiles();
  #lanes = new Lanes();
  #empty = h(".empty", {}, note(NOTHING_YET));
  #underLanes = h(".split");
  #burstNote = h("p.bad", { role: "status" });
  #burst = button("Send a burst", () => this.#sendBurst(), ".primary");
  #diagnosis = h("div");
  #targets = stack();
  #time = stack();
  #requests = h("div");
  #watching = 0;
  #polling = false;
  #timer = null;
  #drawn = null;

  constructor() {
    const ago = (value) => (value < 0 ? `−${count(-value)} s` : "now");
    const x = { label: "The last minute", format: ago, tick: ago };
    this.throughput = new Chart("Output tokens a second", { x, y: AMOUNT, series: ["tokens"] });
    this.queue = new Chart("Requests", { x, y: AMOUNT, series: ["running", "waiting"] });
    this.throughput.show([[], []]);
    this.queue.show([[], [], []]);
    this.#lanes.setSize(ROWS, "chat-0000".length);
    const steps = h(
      "section.card",
      { "aria-label": "Recent steps" },
      h("header.split", {}, h("h2", {}, "Recent steps"), this.#burstNote, this.#burst),
      h(".layers", {}, this.#lanes.element, this.#empty),
      this.#underLanes,
    );
    const conversation = chat((reply) => this.#watch(reply));
    this.element = stack(
      [this.#title, this.#problem, this.#tiles],
      h(".columns.uneven", {}, steps, conversation),
      this.#diagnosis,
      columns(
        card("Against the targets", this.#targets),
        card("Queue against inference", this.#time),
      ),
      card("Over time", chartRow([this.throughput, this.queue])),
      card("Latest requests", this.#requests),
    );
    document.addEventListener("visibilitychange", () => this.wake());
  }

  /** Polls soon, after any poll that is on its way. Polling stops when nobody can see it. */
  wake(ms = 0) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => (this.#polling ? this.wake(100) : this.#poll()), ms);
  }

  async #poll() {
    if (document.hidden || this.element.offsetParent === null) return;
    let costMs = 0;
    [this.#polling, this.#timer] = [true, null];
    try {
      const response = await call(`run?last=${WINDOW_SECONDS}s&steps=${STEPS}`);
      costMs = Number(/dur=([\d.]+)/.exec(response.headers.get("Server-Timing"))?.[1] ?? 0);
      this.#draw(await response.json());
      fill(this.#problem);
    } catch (error) {
      if (!this.#problem.textContent)
        fill(this.#problem, `${error.message} What is shown is out of date.`);
    }
    this.#polling = false;
    if (this.#timer) return; // it was woken meanwhile
    const pace = this.#watching ? WATCHING : USUAL;
    this.wake(Math.max(pace.leastMs, costMs / pace.share));
  }

  async #watch(work) {
    this.#watching++;
    this.wake(WATCHING.leastMs / 2);
    try {
      return await work;
    } finally {
      this.#watching--;
      this.wake();
    }
  }

  async #sendBurst() {
    if (this.#burst.ariaDisabled) return;
    this.#burst.ariaDisabled = true;
    fill(this.#burstNote);
    try {
      const { sent, errors } = await (await this.#watch(call("ui/burst", {}))).json();
      if (errors.length) fill(this.#burstNote, `${errors.length} of ${sent} failed: ${errors[0]}`);
    } catch (error) {
      fill(this.#burstNote, error.message);
    }
    this.#burst.ariaDisabled = null;
  }

  #draw(run) {
    const { summary, settings, steps, open, requests, measurement } = run;
    const slices = overTime(run, measurement.now - WINDOW_SECONDS, measurement.now, WINDOW_SECONDS);
    const times = slices.times.map((_, n) => n + 1 - WINDOW_SECONDS);
    this.throughput.show([times, slices.tokens]);
    this.queue.show([times, slices.running, slices.waiting]);

    const rate = slices.tokens.slice(-RATE_SECONDS).reduce((a, b) => a + b) / RATE_SECONDS;
    const step = open.length ? steps.at(-1) : null; // with nobody here, the last step is history
    const waiting = step?.waiting ?? open.length;
    const why = waiting ? (LIMITS[step?.held_by] ?? "until the next step") : "nobody is waiting";
    fill(
      this.#tiles,
      tile("Queue", count(waiting), why),
      occupancy(step ?? { running: 0, kv_tokens: 0 }, settings),
      tile("Output tokens a second", figure(rate), `over the last ${RATE_SECONDS} s`),
    );

    // Redraw only on a change, so as not to disturb a selection or a click.
    const state = [steps.at(-1)?.end, steps.length, requests.length, open.length].join();
    if (state === this.#drawn || this.element.querySelector("button.name:active")) return;
    this.#drawn = state;
    const policy = note(`policy ${settings.policy}`);
    fill(this.#title, h("h1", {}, measurement.model), sourceBadge(run), policy);
    const judged = requests.length ? `${count(requests.length)} ended in the last minute. ` : "";
    fill(this.#diagnosis, diagnosis(summary.diagnosis, judged));
    fill(this.#targets, targets(run));
    fill(this.#time, queueAgainstInference(summary));
    const latest = [...requests, ...open].sort((a, b) => b.arrival - a.arrival).slice(0, ROWS);
    const listed = latest.length ? requestTable(latest, run) : note("None in the last minute.");
    fill(this.#requests, listed);
    this.#drawSteps(run);
  }

  #drawSteps(run) {
    const last = run.steps.length - 1;
    this.#empty.hidden = last >= 0;
    this.#lanes.element.style.visibility = last >= 0 ? "" : "hidden";
    let latest = "";
    if (last >= 0) {
      const timeline = timelineOf(run);
      const { start, end } = run.steps[last];
      this.#lanes.draw(timeline, 0, last, false);
      this.#lanes.point(last, run.open.length === 0);
      latest = `Latest step, ${seconds(end - start)}: ${batchText(snapshot(timeline, last), last)}`;
    }
    fill(this.#underLanes, legend(run), h("p.note.line.latest", {}, latest));
  }
}
