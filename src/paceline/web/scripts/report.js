// A report on one run or several. Each is {name, run, findings}.

import { about, comparisonCard, diagnosis, settingsCard, sourceBadge } from "./about.js";
import { card, choices, columns, fill, h, note, stack, tiles } from "./dom.js";
import { distributionsCard, kneeCard, overTimeCard, pointsCard } from "./figures.js";
import { queueAgainstInference, targets, tile } from "./gauges.js";
import { Player } from "./player.js";
import { requestTable } from "./request.js";
import { count, figure, percent, seconds } from "./words.js";

const SLOWEST = 10;

export function report({ runs, comparison }) {
  const shown = withShortNames(runs);
  if (shown.length === 1) return stack(oneRun(shown[0], distributionsCard(shown)));
  const chosen = stack(oneRun(shown[0]));
  const options = shown.map((each) => [each, each.name]);
  const chooser = choices("Run in detail", options, (each) => fill(chosen, oneRun(each)));
  return stack(
    h("header.title", {}, h("h1", {}, `${shown.length} runs compared`)),
    comparisonCard(shown, comparison),
    !shown.every(({ run }) => run.knee) && pointsCard(shown),
    distributionsCard(shown),
    h(".split", {}, chooser.element),
    chosen,
  );
}

/** Files go by their own names, unless only their folders tell them apart. */
function withShortNames(runs) {
  const names = runs.map(({ name }) => (name.includes("://") ? name : name.split("/").at(-1)));
  return new Set(names).size < runs.length
    ? runs
    : runs.map((each, n) => ({ ...each, name: names[n] }));
}

function oneRun(shown, distributions) {
  const { name, run } = shown;
  const { summary } = run;
  const { model, workload } = about(run);
  // A search keeps a run that met the budget, so take the diagnosis of the first load that missed.
  const beyond = run.knee?.steps.find((step) => !step.holds && step.diagnosis);
  const slowest = run.requests
    .toSorted((a, b) => (b.latency ?? -1) - (a.latency ?? -1))
    .slice(0, SLOWEST);
  const subtitle = note([model, workload].filter(Boolean).join(" · "));
  return [
    h("header.title", {}, h("h1", {}, name), sourceBadge(run), subtitle),
    beyond
      ? diagnosis(beyond.diagnosis, `At ${figure(beyond.rate)} a second: `)
      : diagnosis(summary.diagnosis),
    headline(summary),
    run.knee && kneeCard(shown),
    run.steps?.length > 0 && player(run),
    columns(
      card("Against the targets", targets(summary)),
      card("Queue against inference", queueAgainstInference(summary), littlesLaw(summary)),
    ),
    overTimeCard(run),
    distributions,
    slowest.length > 0 && card("Slowest requests", requestTable(slowest, run)),
    settingsCard(run),
  ];
}

function headline(summary) {
  const { requests, failed, latency, overloaded } = summary;
  return tiles(
    tile("Requests", count(requests), failed ? `${count(failed)} failed` : "none failed"),
    tile(
      "Output tokens a second",
      figure(summary.output_tokens_per_second),
      `${figure(summary.requests_per_second)} requests a second`,
    ),
    overloaded
      ? tile("Latency", "Grows", "overloaded: no steady state")
      : tile("Median latency", seconds(latency.p50), `p99 ${seconds(latency.p99)}`),
    tile("Inside both targets", percent(summary.inside_targets), "of requests"),
  );
}

export function littlesLaw({ littles_law: law, overloaded, arrival_rate, requests_per_second }) {
  if (overloaded) {
    const rates = `${figure(arrival_rate)} requests arrive a second and ${figure(requests_per_second)} finish`;
    return note(
      `Overloaded: ${rates}. The queue grows without limit, so there is no steady latency.`,
    );
  }
  if (!law) return null;
  const product = `${figure(law.arrival_rate)} arrivals a second × ${seconds(law.mean_latency)} each`;
  return note(`Little's law: ${product} = ${figure(law.in_system)} in the system.`);
}

function player(run) {
  const made = new Player();
  made.load(run);
  return made.element;
}
