// What a run is and what it found, in words and tables.

import { card, factTable, h, note, table } from "./dom.js";
import { count, figure, flag, percent, round, seconds } from "./words.js";

const SOURCES = { simulated: "Simulated", bench: "Measured by bench", live: "Measured live" };
const UNITS = { seconds, rate: figure, share: percent };
const VERDICTS = {
  better: "better",
  worse: "worse",
  noise: "within noise",
  too_few: "too few to tell",
};

export const about = (run) => run.simulation ?? run.measurement ?? {};

export function sourceBadge({ source }) {
  const kind = source === "simulated" ? "simulated" : "measured";
  return h(`span.badge.${kind}`, {}, SOURCES[source] ?? "Source not recorded");
}

/** The diagnosis, with each option in it set as code. */
export function diagnosis(found, lead = "") {
  if (!found) return null;
  const parts = found.text
    .split(/(--[a-z-]+)/)
    .map((text, n) => (n % 2 ? h("code", {}, text) : text));
  const kind = found.cause ? "p.diagnosis.bound" : "p.diagnosis";
  return h(kind, {}, h("b", {}, "Diagnosis "), lead, parts);
}

export function comparisonCard(shown, { settings, figures, same_requests }) {
  const cell = ({ unit, values, changes }, n) => {
    const change = changes[n];
    const share = change && values[0] ? Math.round((100 * change.difference) / values[0]) : null;
    const signed = share === null ? "" : `${share < 0 ? "−" : "+"}${count(Math.abs(share))}% `;
    const tone = { better: ".good", worse: ".bad" }[change?.verdict] ?? ".muted";
    return [
      UNITS[unit](values[n]),
      change && h(`span.change${tone}`, {}, signed + VERDICTS[change.verdict]),
    ];
  };
  const rows = [
    ["Source", ...shown.map(({ run }) => sourceBadge(run))],
    ...Object.entries(settings).map(([name, values]) => [
      h("code", {}, flag(name)),
      ...values.map(setting),
    ]),
    ["Requests", ...shown.map(({ run }) => count(run.requests.length))],
    ...figures.map((each) => [each.label, ...shown.map((_, n) => cell(each, n))]),
  ];
  const caution = same_requests
    ? ""
    : " The runs had different requests, which may explain a difference.";
  return card(
    "Side by side",
    table(["Figure", ...shown.map(({ name }) => name)], rows),
    note(`Changes are against ${shown[0].name}.${caution}`),
  );
}

const setting = (value) => String(value ?? "not set");

export function settingsCard(run) {
  const { workload, model, url, cost, cost_source, noise, seed, notes } = about(run);
  const terms = Object.entries(cost ?? {}).map(
    ([term, time]) => `${term}=${Number(Number(time).toPrecision(4))}`,
  );
  const facts = [
    ["Workload", workload],
    ["Model", model],
    ["Server", url],
    ["First-token target", run.summary.ttft_target && seconds(run.summary.ttft_target, round)],
    ["Gap target", run.summary.gap_target && seconds(run.summary.gap_target, round)],
    ["Step cost", terms.join(", ")],
    ["Cost from", cost_source],
    ["Noise", noise && percent(noise)],
    ["Seed", seed?.toString()],
    ...[notes ?? []].flat().map((text) => ["Note", text]),
  ];
  const options = Object.entries(run.settings).map(([name, value]) => [
    h("code", {}, name),
    setting(value),
  ]);
  const untold = note("This server did not tell its settings.");
  const given = options.length ? table(null, options) : untold;
  return card("Settings", h(".columns.wrapping", {}, given, factTable(facts)));
}
