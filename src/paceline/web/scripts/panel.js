// The player's account of one step. Every part has a fixed height, so nothing moves as it plays.

import { h } from "./dom.js";
import { meter } from "./gauges.js";
import { swatch } from "./lanes.js";
import { batchText, narrate } from "./narration.js";
import { STATES, snapshot } from "./timeline.js";
import { count, list, moment, seconds } from "./words.js";

export function stepPanel(timeline, index) {
  const { run, steps } = timeline;
  const [step, now] = [steps[index], snapshot(timeline, index)];
  const names = (rows) =>
    list(
      rows.map((row) => row.name),
      8,
    ) || "–";
  const fact = (kind, mark, label, rows) => [
    h("dt", {}, mark, label),
    h("dd", { "data-state": kind, title: names(rows) }, names(rows)),
  ];
  const states = Object.keys(STATES).filter(
    (s) => s !== "held" || run.settings.policy === "static",
  );
  const done = [...now.finished, ...now.finishing].sort((a, b) => a.finishedAt - b.finishedAt);
  const batch = batchText(now, index);
  return [
    h(
      ".account",
      {},
      h("h3", {}, `Step ${count(index + 1)} of ${count(steps.length)}`),
      h("p.note.line", {}, `at ${moment(step.start)}, for ${seconds(step.end - step.start)}`),
      h("p.batch.line", { title: batch }, batch),
      h("p.story", {}, narrate(timeline, index, now)),
    ),
    h(
      "dl.states",
      {},
      states.map((state) => fact(state, swatch(state), STATES[state].label, now[state])),
      fact("finished", h("span.event.finished", { "aria-hidden": "true" }, "✓"), "Finished", done),
    ),
    h(
      ".occupancy",
      {},
      meter("Seats", step.running, run.settings.max_num_seqs, "taken"),
      meter("KV cache", step.kv_tokens, run.settings.kv_cache_tokens, "used"),
    ),
  ];
}
