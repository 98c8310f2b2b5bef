// What a run is and what it found. The server's `findings` has judged it; this only draws them.

import { card, factTable, h, note, table } from "./dom.js";
import { flag, percent, round, seconds } from "./words.js";

const SOURCES = { simulated: "Simulated", bench: "Measured by bench", live: "Measured live" };

export const about = (run) => run.simulation ?? run.measurement ?? {};

export function sourceBadge({ source }) {
  const kind = source === "simulated" ? "simulated" : "measured";
  return h(`span.badge.${kind}`, {}, SOURCES[source] ?? "Source not recorded");
}

/** Text with each option and `command` in it set as code, and each time kept on one line. */
export const withOptions = (text) =>
  text
    .replace(/(\d) (m?s)\b/g, "$1\u00a0$2")
    .split(/(--[a-z-]+|`[^`]+`)/)
    .map((part, n) => (n % 2 ? h("code", {}, part.replaceAll("`", "")) : part));

export function diagnosis(found, lead = "", title = "Diagnosis") {
  if (!found) return null;
  const kind = found.cause ? "p.diagnosis.bound" : "p.diagnosis";
  return h(kind, {}, h("b", {}, `${title} `), lead, withOptions(found.text));
}

/** Why the figures are not what they seem: overload, a burst, or answers that were cut short. */
export const warnings = ({ findings }) => findings.warnings.map((text) => h("p.warning", {}, text));

export const remarks = (run) => [...run.findings.warnings, ...run.findings.remarks].map((t) => note(t));

/** Each tier's times against the limits that the run is judged by. */
export function targets({ findings }) {
  const tier = ([title, gauges]) =>
    h(".stack", { role: "group", "aria-label": title }, title && h("h3.tier", {}, title), gauges.map(gauge));
  return findings.tiers.map(tier);
}

function gauge({ label, median, tail, limit, verdict, is_met, detail }) {
  const scale = 1.15 * Math.max(limit, tail ?? 0);
  const share = (time) => `${(100 * (time ?? 0)) / scale}%`;
  const judged = is_met ? h("span.good", {}, `✓ ${verdict}`) : h("span.bad", {}, `▲ ${verdict}`);
  const goal = verdict && h("span", {}, judged, ` ${seconds(limit, round)}`);
  return h(
    ".target",
    { role: "group", "aria-label": label },
    h("p.split", {}, h("b", {}, label), goal),
    h(
      ".track",
      {},
      h(".level.tail", { style: { width: share(tail) } }),
      h(".level", { style: { width: share(median) } }),
      h(".goal", { style: { left: share(limit) } }),
    ),
    note(detail),
  );
}

const setting = (value) => String(value ?? "not set");

export function settingsCard(run) {
  const { workload, model, url, engine, cost, cost_source, noise, seed, notes } = about(run);
  const terms = Object.entries(cost ?? {}).map(
    ([term, time]) => `${term}=${Number(Number(time).toPrecision(4))}`,
  );
  const facts = [
    ["Workload", workload],
    ["Model", model],
    ["Server", url],
    ["Step cost", terms.join(", ")],
    ["Cost from", cost_source && withOptions(String(cost_source))],
    ["Noise", noise && percent(noise)],
    ["Seed", seed?.toString()],
    ...[notes ?? []].flat().map((text) => ["Note", text]),
  ];
  const options = Object.entries({ ...run.settings, ...engine }).map(([name, value]) => [
    h("code", {}, flag(name)),
    setting(value),
  ]);
  const untold = note("This server did not tell its settings.");
  const given = options.length ? table(null, options) : untold;
  return card("Settings", h(".columns.wrapping", {}, given, factTable(facts)));
}
