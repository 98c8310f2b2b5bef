// Sliders that rerun the server's own simulator. Nothing here knows how a batch is formed.

import { diagnosis } from "./about.js";
import { card, choices, fill, h, menu, note, stack, tiles } from "./dom.js";
import { tile } from "./gauges.js";
import { whyHeld } from "./narration.js";
import { Player } from "./player.js";
import { littlesLaw } from "./report.js";
import { call } from "./server.js";
import { count, plural, seconds } from "./words.js";

const tokens = (value) => plural(value, "token");
const SLIDERS = {
  max_num_seqs: { label: "Seats", format: count },
  kv_cache_tokens: { label: "Cache size", format: tokens },
  prompt_tokens: { label: "Request size", format: (value) => plural(value, "prompt token") },
  output_tokens: { label: "Answer length", format: tokens, inScript: true },
  requests: { label: "Requests", format: count, inScript: true },
  rate: {
    label: "Load",
    format: (rate) => (rate ? `${rate} a second` : "all at once"),
    inScript: true,
  },
};

export function whatIf({ stops, presets }) {
  let question;
  let asking = false;
  const [lesson, problem] = [note(), h("p.problem", { role: "alert" })];
  const [outcome, stage] = [h(".stack", { role: "status" }), h("div")];
  const player = new Player();
  const results = h(".stack.results", {}, problem, outcome, stage);

  const choose = (preset) => {
    const { values, script, lesson: text } = presets[preset];
    lesson.textContent = text;
    change({ ...values, preset, scripted: script.length > 0 });
  };
  const change = (values) => {
    question = { ...question, ...values };
    for (const [name, control] of Object.entries(controls))
      control.set(question[name], question.scripted);
    if (!asking) ask();
  };
  // One question at a time: of the values that a slider passes meanwhile, only the last is asked.
  const ask = async () => {
    const asked = question;
    results.ariaBusy = asking = true;
    try {
      const run = await (await call("ui/what-if", asked)).json();
      const peak = busiestStep(run);
      fill(outcome, describe(run, run.steps[peak]));
      if (run.steps.length) player.load(run, asked.scripted ? 0 : peak);
      fill(stage, run.steps.length > 0 && player.element);
      fill(problem);
    } catch (error) {
      fill(problem, error.message);
      [outcome, stage].forEach((stale) => fill(stale));
    }
    results.ariaBusy = asking = false;
    if (question !== asked) ask();
  };

  const examples = Object.entries(presets).map(([name, { title }]) => [name, title]);
  const example = menu("Example", examples, examples[0][0], choose);
  const policies = stops.policy.map((name) => [name, name]);
  const controls = { policy: choices("Policy", policies, (policy) => change({ policy })) };
  for (const name of Object.keys(SLIDERS)) controls[name] = slider(name, stops[name], change);
  choose(examples[0][0]);
  const elements = Object.values(controls).map(({ element }) => element);
  const side = stack(card("Start from", example, lesson), card("Change", elements));
  return h(".what-if", {}, side, results);
}

function slider(name, stops, change) {
  const { label, format, inScript } = SLIDERS[name];
  // Moving a load slider replaces the example's own requests with evenly spaced ones.
  const oninput = () =>
    change({ [name]: stops[input.valueAsNumber], ...(inScript && { scripted: false }) });
  const input = h("input", {
    type: "range",
    min: 0,
    max: stops.length - 1,
    "aria-label": label,
    oninput,
  });
  const shown = h("b");
  const set = (value, scripted) => {
    input.value = stops.indexOf(value);
    input.ariaValueText = shown.textContent =
      scripted && inScript ? "as in the example" : format(value);
  };
  return { element: h("label.slider", {}, h("span.split", {}, label, shown), input), set };
}

/**
 * The step that shows what bound the run: the most running, and then the longest queue. A limit
 * that lasts outranks a step's budget, which only makes newcomers take turns.
 */
function busiestStep({ steps }) {
  const rank = (step) => [step.running, step.waiting, step.held_by === "step_budget" ? 0 : 1];
  const lead = (a, b) =>
    rank(a)
      .map((value, n) => value - rank(b)[n])
      .find(Boolean) ?? 0;
  return steps.reduce((best, step, n) => (lead(step, steps[best]) > 0 ? n : best), 0);
}

function describe({ summary, settings }, step) {
  const why = step?.waiting ? `because ${whyHeld(step, settings)}` : "nobody, at the peak";
  const extras = [
    summary.preemptions && plural(summary.preemptions, "preemption"),
    summary.failed && `${count(summary.failed)} refused`,
  ];
  const requests = plural(summary.requests, "request");
  const setbacks = extras.filter(Boolean).join(", ") || "no preemptions";
  return [
    tiles(
      tile("Run at once", count(step?.running ?? 0), `of ${requests}, at the peak`),
      tile("Wait", count(step?.waiting ?? 0), why),
      tile("Mean wait", seconds(summary.wait.mean), `longest ${seconds(summary.wait.max)}`),
      tile("All done after", seconds(summary.finished_at), setbacks),
    ),
    diagnosis(summary.diagnosis),
    littlesLaw(summary),
  ];
}
