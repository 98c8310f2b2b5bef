// One model as it is now, from polling GET /run.

import { diagnosis, remarks, sourceBadge, targets } from "./about.js";
import { Chart } from "./chart.js";
import { Chat } from "./chat.js";
import { button, card, fill, h, note, stack, tiles } from "./dom.js";
import { AMOUNT, chartRow } from "./figures.js";
import { occupancy, queueAgainstInference, tile } from "./gauges.js";
import { Lanes, legend } from "./lanes.js";
import { batchText } from "./narration.js";
import { RequestList } from "./request.js";
import { overTime } from "./series.js";
import { call, forModel, read } from "./server.js";
import { snapshot, timelineOf } from "./timeline.js";
import { count, figure, seconds, withShortNames } from "./words.js";

const WINDOW_SECONDS = 60;
const RATE_SECONDS = 5;
const STEPS = 120;
const ROWS = 14;
const NOTHING_YET = "Nothing has run in the last minute. Send a burst to see batching.";
const HELD = "held under the pointer";

export class Live {
  #title = h("header.title");
  #tiles = tiles();
  #lanes = new Lanes();
  #empty = h(".empty", {}, note(NOTHING_YET));
  #underLanes = h(".split");
  #burstNote = h("p.bad.line", { role: "status" });
  #burst = button("Send a burst", () => this.#sendBurst(), ".primary");
  #diagnosis = h("div");
  #targets = stack();
  #time = stack();
  #requests = new RequestList(ROWS);
  #overTime = h("div");
  #charts = null;
  #chat;
  #follower;
  #model = null;
  #drawn = {};

  constructor(follower) {
    this.#follower = follower;
    this.#chat = new Chat(follower);
    this.#lanes.setSize(ROWS, "chat-0000".length);
    const steps = h(
      "section.card",
      { "aria-label": "Recent steps" },
      h("header.burst", {}, h("h2", {}, "Recent steps"), this.#burstNote, this.#burst),
      h(".layers", {}, this.#lanes.element, this.#empty),
      this.#underLanes,
    );
    const latest = h(
      "section.card",
      { "aria-label": "Latest requests" },
      h("header.split", {}, h("h2", {}, "Latest requests"), h("p.note.when-held", {}, HELD)),
      this.#requests.element,
    );
    const verdicts = stack(
      this.#diagnosis,
      card("Against the targets", this.#targets),
      card("Queue against inference", this.#time),
    );
    // What can be clicked comes before all text whose height changes, so that nothing pushes it.
    this.element = h(
      ".stack.live",
      {},
      [this.#title, this.#tiles],
      h(".columns.uneven", {}, steps, this.#chat.element),
      h(".columns.uneven", {}, latest, verdicts),
      card("Over time", this.#overTime),
    );
  }

  async refresh(launch, model) {
    const recent = `${forModel("run", model)}&last=${WINDOW_SECONDS}s&steps=${STEPS}`;
    const { body: run, costMs } = await read(recent);
    this.#model = model;
    this.#chat.refresh();
    if (this.#hasChanged("server", launch, model.id)) this.#startOver(model);
    if (this.#hasChanged("title", model.loaded)) {
      const state = `policy ${run.settings.policy}${model.loaded ? "" : " · not in memory"}`;
      fill(this.#title, h("h1", {}, model.id), sourceBadge(run), note(state));
    }
    this.#drawLoad(run);
    const { summary, findings, steps, open, requests } = run;
    const progress = [steps.at(-1)?.end, steps.length, requests.length, open.length];
    if (this.#hasChanged("run", progress, this.#lanes.isHeld, this.#requests.isHeld)) {
      fill(this.#diagnosis, diagnosis(findings.diagnosis, "", "Diagnosis of the last minute"));
      fill(this.#targets, targets(run));
      fill(this.#time, queueAgainstInference(summary), remarks(run));
      this.#requests.show(run);
      this.#drawSteps(run);
    }
    return costMs;
  }

  /** Parts are redrawn only on a change, which leaves a selection in them alone. */
  #hasChanged(part, ...state) {
    return this.#drawn[part] !== (this.#drawn[part] = JSON.stringify(state));
  }

  #startOver({ task }) {
    this.#drawn = { server: this.#drawn.server };
    this.#tell("");
    const ago = (value) => (value < 0 ? `−${count(-value)} s` : "now");
    const x = { label: "The last minute", format: ago, tick: ago };
    const rate = `${task === "generate" ? "Output" : "Prompt"} tokens a second`;
    this.#charts = [
      new Chart(rate, { x, y: AMOUNT, series: ["tokens"] }),
      new Chart("Requests", { x, y: AMOUNT, series: ["running", "waiting"] }),
    ];
    fill(this.#overTime, chartRow(this.#charts));
  }

  async #sendBurst() {
    if (this.#burst.ariaDisabled || !this.#model) return;
    this.#burst.ariaDisabled = true;
    this.#tell("");
    try {
      const sending = call(forModel("ui/burst", this.#model), {});
      this.#tell((await (await this.#follower.watch(sending)).json()).problem);
    } catch (error) {
      this.#tell(error.message);
    }
    this.#burst.ariaDisabled = null;
  }

  #tell(problem) {
    this.#burstNote.textContent = this.#burstNote.title = problem;
  }

  #drawLoad(run) {
    const { settings, measurement, present } = run;
    const [throughput, queue] = this.#charts;
    const counted = this.#model.task === "generate" ? run : countingPrompts(run);
    const { now } = measurement;
    const slices = overTime(counted, now - WINDOW_SECONDS, now, WINDOW_SECONDS);
    const times = slices.times.map((_, n) => n + 1 - WINDOW_SECONDS);
    throughput.show([times, slices.tokens]);
    queue.show([times, slices.running, slices.waiting]);

    const rate = slices.tokens.slice(-RATE_SECONDS).reduce((a, b) => a + b) / RATE_SECONDS;
    fill(
      this.#tiles,
      tile("Queue", count(present.waiting), withShortNames(present.why)),
      occupancy(present, settings),
      tile(throughput.title, figure(rate), `over the last ${RATE_SECONDS} s`),
    );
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

/** A model that only reads has no answers, so its work is the prompts that it has finished. */
function countingPrompts(run) {
  const requests = run.requests
    .filter(({ failure }) => !failure)
    .map((each) => ({ ...each, ttft: null, output_tokens: each.prompt_tokens }));
  return { ...run, requests };
}
