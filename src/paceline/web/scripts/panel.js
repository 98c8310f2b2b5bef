// The player's account of one step. Every part has a fixed height, so nothing moves as it plays.

import { h } from "./dom.js";
import { occupancy } from "./gauges.js";
import { swatch } from "./lanes.js";
import { batchText, narrate } from "./narration.js";
import { STATES, snapshot, statesOf } from "./timeline.js";
import { count, listNames, moment, seconds } from "./words.js";

export function stepPanel(timeline, index) {
  const { run, steps } = timeline;
  const [step, now] = [steps[index], snapshot(timeline, index)];
  const fact = (kind, mark, label, rows) => {
    const names = listNames(rows, 8) || "–";
    return [h("dt", {}, mark, label), h("dd.line", { "data-state": kind, title: names }, names)];
  };
  const done = [...now.finished, ...now.finishing].sort((a, b) => a.finishedAt - b.finishedAt);
  const batch = batchText(now, index);
  return [
    h(
      ".account",
      {},
      h("h3.line", {}, `Step ${count(index + 1)} of ${count(steps.length)}`),
      h("p.note.line", {}, `at ${moment(step.start)}, for ${seconds(step.end - step.start)}`),
      h("p.batch.line", { title: batch }, batch),
      h("p.story", {}, narrate(timeline, index, now)),
    ),
    h(
      "dl.states",
      {},
      statesOf(run).map((state) => fact(state, swatch(state), STATES[state].label, now[state])),
      fact("finished", h("span.event.finished", { "aria-hidden": "true" }, "✓"), "Finished", done),
    ),
    h(".occupancy", {}, occupancy(step, run.settings)),
  ];
}
