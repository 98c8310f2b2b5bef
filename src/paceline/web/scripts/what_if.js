// Sliders that rerun the server's own simulator. Nothing here knows how a batch is formed.

import { diagnosis, warnings } from "./about.js";
import { button, card, choices, fill, h, menu, note, stack, tiles } from "./dom.js";
import { tile } from "./gauges.js";
import { Player } from "./player.js";
import { call } from "./server.js";
import { count, plural } from "./words.js";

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
  const [lesson, total, problem] = [note(), note(), h("p.problem", { role: "alert" })];
  const [headline, outcome, stage] = [tiles(), stack(), h("div")];
  headline.role = "status";
  const player = new Player();
  const results = h(".stack.results", {}, headline, problem, outcome, stage);

  const exampleOf = (preset) => {
    const { values, script } = presets[preset];
    return { ...values, preset, scripted: script.length > 0 };
  };
  const change = (values) => {
    question = { ...question, ...values };
    const example = exampleOf(question.preset);
    const changed = Object.keys(example).filter((name) => question[name] !== example[name]);
    for (const [name, control] of Object.entries(controls))
      control.set(question[name], question.scripted);
    lesson.textContent = presets[question.preset].lesson;
    total.textContent = sizeOf(question, presets[question.preset].script);
    restore.disabled = changed.length === 0;
    writeAddress(question, changed);
    if (!asking) ask();
  };
  const choose = (preset) => change(exampleOf(preset));
  // One question at a time: of the values that a slider passes meanwhile, only the last is asked.
  const ask = async () => {
    const asked = question;
    results.ariaBusy = asking = true;
    try {
      const run = await (await call("ui/what-if", asked)).json();
      const remarks = run.findings.remarks.map((text) => note(text));
      fill(headline, run.outcome.tiles.map((each) => tile(...each)));
      fill(outcome, warnings(run), diagnosis(run.findings.diagnosis), remarks);
      if (run.steps.length) player.load(run, asked.scripted ? 0 : run.outcome.step);
      fill(stage, run.steps.length > 0 && player.element);
      fill(problem);
    } catch (error) {
      fill(problem, error.message);
      [headline, outcome, stage].forEach((stale) => fill(stale));
    }
    results.ariaBusy = asking = false;
    if (question !== asked) ask();
  };

  const { preset, ...changes } = readAddress(stops, presets);
  const examples = Object.entries(presets).map(([name, { title }]) => [name, title]);
  const example = menu("Example", examples, preset, choose);
  const restore = button("Restore the example", () => choose(question.preset));
  const policies = stops.policy.map((name) => [name, name]);
  const controls = { policy: choices("Policy", policies, (policy) => change({ policy })) };
  for (const name of Object.keys(SLIDERS)) controls[name] = slider(name, stops[name], change);
  change({ ...exampleOf(preset), ...changes });
  const elements = Object.entries(controls).map(([name, { element }]) => [
    element,
    name === "output_tokens" && total,
  ]);
  const side = stack(card("Start from", example, lesson), card("Change", elements, restore));
  return h(".what-if", {}, side, results);
}

function sizeOf({ prompt_tokens: prompt, output_tokens, scripted }, script) {
  const answer = scripted ? Math.max(...script.map(([, , length]) => length)) : output_tokens;
  const sum = `${count(prompt)} + ${count(answer)} = ${tokens(prompt + answer)}`;
  return `${scripted ? "The largest" : "Each"} request is ${sum} in all.`;
}

/** The example, and what was changed in it. Anything that no slider could give is ignored. */
function readAddress(stops, presets) {
  const given = new URLSearchParams(location.search);
  const names = Object.keys(presets);
  const allowed = { ...stops, preset: names, scripted: [false] };
  const found = Object.entries(allowed)
    .map(([name, values]) => [name, values.find((value) => String(value) === given.get(name))])
    .filter(([, value]) => value !== undefined);
  return { preset: names[0], ...Object.fromEntries(found) };
}

function writeAddress(question, changed) {
  const address = new URL(location);
  for (const name of Object.keys(question)) address.searchParams.delete(name);
  for (const name of ["preset", ...changed]) address.searchParams.set(name, question[name]);
  history.replaceState(null, "", address);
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
