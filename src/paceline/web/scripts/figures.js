// The charts of a report, each from one run or several.

import { withOptions } from "./about.js";
import { Chart } from "./chart.js";
import { foldingTable } from "./comparison.js";
import { card, h, note } from "./dom.js";
import { RANKS, overTime, percentiles } from "./series.js";
import { count, figure, percent, round, seconds } from "./words.js";

export const AMOUNT = { format: (value) => figure(value), tick: round };
const TIME = { format: (value) => seconds(value), tick: (value) => seconds(value, round) };
const SERVED = { ...AMOUNT, label: "Requests served a second" };
const TIMES = { ttft: "First token", gap: "Largest gap", latency: "Latency" };
const SLICES = 200;

export function chartRow(charts) {
  const elements = charts.filter(Boolean).map((chart) => chart.element);
  return h(".charts", {}, elements);
}

const limit = (name, time) => (time ? [{ y: time, label: `${name} ${seconds(time, round)}` }] : []);

/** Of several runs, all are held to the first one's limits. */
const goalMark = ({ findings: { goal, goal_name } }, name) =>
  limit(goal_name === "budget" ? "budget" : "target", goal[name]);

/** It may break between its words, and not at the hyphens in them. */
const command = (line) =>
  h("code.command", {}, line.split(/(--[a-z-]+)/).map((part, n) => (n % 2 ? h("code", {}, part) : part)));

export function kneeCard({ knee, search }) {
  // Past the ceiling more load serves no more, and a line through those steps would double back.
  const steps = [];
  for (const step of knee.steps)
    if (step.requests_per_second > (steps.at(-1)?.requests_per_second ?? -1)) steps.push(step);
  const best = knee.steps.find((step) => step.rate === knee.capacity);
  const mark = best
    ? [{ x: best.requests_per_second, label: `knee at ${figure(knee.capacity)} offered` }]
    : [];
  const rank = `p${knee.budget.percentile}`;
  const measured = Object.keys(TIMES).filter((name) => steps.some((step) => step[name]));
  const charts = measured.map((name) => {
    const column = (n) => steps.map((step) => step[name]?.[n] ?? null);
    const options = { x: SERVED, y: TIME, series: [rank, "median"], style: "both" };
    const data = [steps.map((step) => step.requests_per_second), column(1), column(0)];
    const marks = [...mark, ...limit("budget", knee.budget[name])];
    return new Chart(TIMES[name], options).show(data, marks);
  });
  const loads = knee.steps.map((step, n) => [
    `${figure(step.rate)} a second`,
    figure(step.requests_per_second),
    count(step.requests),
    ...measured.map((name) => seconds(step[name]?.[1])),
    percent(step.inside),
    h(step.holds ? "span.good" : "span.bad", {}, `${step.holds ? "✓" : "▲"} ${search.outcomes[n]}`),
  ]);
  const times = measured.map((name) => `${TIMES[name]}, ${rank}`);
  const headings = ["Offered", "Served a second", "Sent", ...times, "Inside budget", "Verdict"];
  const entry = ([label, text]) => [h("dt", {}, label), h("dd", {}, withOptions(text))];
  const line = knee.serve && [h("dt", {}, "Run"), h("dd", {}, command(knee.serve))];
  return card(
    "Latency against throughput",
    h("dl.findings", {}, search.conclusions.map(entry), line),
    chartRow(charts),
    loads.length > 0 && foldingTable(headings, loads),
  );
}

/** With no search to draw, each run is one point. */
export function pointsCard(shown) {
  const charts = ["ttft", "latency"].map((field) => {
    const points = shown.map(({ name, run }, series) => ({
      x: run.summary.requests_per_second,
      y: run.summary.tiers[run.findings.tier]?.[field].p90,
      label: name,
      series,
    }));
    const known = points.filter(({ y }) => y != null).sort((a, b) => a.x - b.x);
    if (!known.length) return null;
    const column = (_, series) => known.map((point) => (point.series === series ? point.y : null));
    const options = { x: SERVED, y: TIME, series: shown.map(({ name }) => name), style: "points" };
    const data = [known.map(({ x }) => x), ...shown.map(column)];
    const marks = [...goalMark(shown[0].run, field), ...known];
    return new Chart(`${TIMES[field]}, p90`, options).show(data, marks);
  });
  return card("Latency against throughput", chartRow(charts));
}

export function distributionsCard(shown) {
  const rank = (value) => `p${value}`;
  const x = { label: "Percentile of requests", format: rank, tick: rank };
  const series = shown.map(({ name }) => name);
  const charts = Object.entries(TIMES).map(([name, title]) => {
    const columns = shown.map(({ run }) => percentiles(run, name === "gap" ? "max_gap" : name));
    if (columns.every(([least]) => least === null)) return null;
    const marks = goalMark(shown[0].run, name);
    return new Chart(title, { x, y: TIME, series }).show([RANKS, ...columns], marks);
  });
  const whose = shown.some(({ run }) => run.findings.tiers.length > 1) && note("Of interactive requests.");
  return charts.some(Boolean) && card("Distributions", whose, chartRow(charts));
}

export function overTimeCard(run) {
  if (!run.requests.length) return null;
  const [start, end] = [run.requests[0].arrival, run.summary.finished_at];
  const { times, waiting, running, tokens, memory } = overTime(run, start, end, SLICES);
  const x = { ...TIME, label: "Time in the run" };
  const chart = (title, series, columns, marks) =>
    new Chart(title, { x, y: AMOUNT, series }).show([times, ...columns], marks);
  const seen = run.steps?.some((step) => step.kv_tokens != null);
  const cache = run.settings.kv_cache_tokens;
  // A cache far above its use would flatten the line, and a live server forgets its oldest steps.
  const isNear = cache && cache < 4 * Math.max(...memory);
  const marks = isNear ? [{ y: cache, label: `cache of ${count(cache)}` }] : [];
  const held = seen && memory.map((level, n) => (times[n] < run.steps[0].start ? null : level));
  const simulate = `simulate ${run.settings.replicas ? "one replica " : ""}with --steps`;
  const why = run.source === "simulated" ? simulate : "use the server's own GET /run";
  return card(
    "Over time",
    chartRow([
      chart("Requests", ["running", "waiting"], [running, waiting]),
      seen && chart("KV cache, in tokens", ["used"], [held], marks),
      chart("Output tokens a second", ["tokens"], [tokens]),
    ]),
    !seen && note(`This run has no steps. For the player and for memory over time, ${why}.`),
  );
}
