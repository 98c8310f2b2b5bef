// A report on one run or several. Each is {name, run}, and a run has its `findings`.

import { about, diagnosis, settingsCard, sourceBadge, targets, warnings } from "./about.js";
import { comparisonCard, differencesCard } from "./comparison.js";
import { card, choices, columns, fill, h, note, stack, tiles } from "./dom.js";
import { distributionsCard, kneeCard, overTimeCard, pointsCard } from "./figures.js";
import { queueAgainstInference, tile } from "./gauges.js";
import { Player } from "./player.js";
import { requestTable } from "./request.js";
import { figure } from "./words.js";

const SLOWEST = 10;

export function report({ runs: shown, comparison }) {
  if (shown.length === 1) return stack(oneRun(shown[0], distributionsCard(shown)));
  const chosen = stack(oneRun(shown[0]));
  const names = shown.map(({ name }) => name);
  const options = shown.map((each) => [each, each.name]);
  const chooser = choices("Run in detail", options, (each) => fill(chosen, oneRun(each)));
  return stack(
    h("header.title", {}, h("h1", {}, `${shown.length} runs compared`)),
    comparisonCard(names, comparison),
    differencesCard(names, comparison),
    shown.map(({ name, run }) => [diagnosis(run.findings.diagnosis, "", name), warnings(run)]),
    !shown.every(({ run }) => run.knee) && pointsCard(shown),
    distributionsCard(shown),
    h(".split", {}, chooser.element),
    chosen,
  );
}

function oneRun(shown, distributions) {
  const { name, run } = shown;
  const { summary, findings } = run;
  const { model, workload } = about(run);
  const slowest = run.requests
    .toSorted((a, b) => (b.latency ?? -1) - (a.latency ?? -1))
    .slice(0, SLOWEST);
  const subtitle = note([model, workload].filter(Boolean).join(" · "));
  const times = [
    findings.tiers.length > 1 && note("Of interactive requests."),
    queueAgainstInference(summary.tiers[findings.tier] ?? summary),
  ];
  return [
    h("header.title", {}, h("h1", {}, name), sourceBadge(run), subtitle),
    diagnosis(findings.diagnosis),
    warnings(run),
    run.knee?.capacity > 0 && note(`These figures are at its capacity, ${figure(run.knee.capacity)} a second.`),
    tiles(findings.tiles.map((each) => tile(...each))),
    run.knee && kneeCard(run),
    run.steps?.length > 0 && player(run),
    columns(
      card(`Against the ${findings.goal_name}`, targets(run)),
      card("Queue against inference", times, findings.remarks.map((text) => note(text))),
    ),
    overTimeCard(run),
    distributions,
    slowest.length > 0 && card("Slowest requests", requestTable(slowest, run)),
    settingsCard(run),
  ];
}

function player(run) {
  const made = new Player();
  made.load(run);
  return made.element;
}
