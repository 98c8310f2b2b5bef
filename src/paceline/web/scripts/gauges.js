// Small pictures of one or two figures. Each also says its figures in words.

import { h, note } from "./dom.js";
import { count, seconds } from "./words.js";

const width = (share) => `${100 * Math.min(1, share || 0)}%`;

export const tile = (label, value, detail) => frame(label, value, null, detail && note(detail));

/** The seats and the cache that were in use in a step. */
export function occupancy({ running, kv_tokens }, settings) {
  const hasCache = settings.kv_cache_tokens !== 0; // an encoder keeps nothing between steps
  return [
    meter("Seats", running, settings.max_num_seqs, "taken"),
    hasCache && meter("KV cache", kv_tokens, settings.kv_cache_tokens, "used"),
  ];
}

/** Reads "5,600 of 8,000 used". A null `capacity` is unbounded. */
function meter(label, used, capacity, verb) {
  const limit = capacity ? ` of ${count(capacity)} ${verb}` : ` ${verb}, no limit`;
  const level = h(used >= 0.95 * capacity ? ".level.full" : ".level", {
    style: { width: width(capacity && used / capacity), minWidth: used && capacity ? "3px" : 0 },
  });
  return frame(label, count(used), limit, h(".track", {}, level));
}

function frame(label, value, unit, below) {
  const reading = h("p.note.value", {}, h("b", {}, value), unit);
  return h(".tile", { role: "group", "aria-label": label }, note(label), reading, below);
}

/** Where some time went. `parts` are [state, label, seconds]; unknown ones are left out. */
export function timeBar(parts) {
  const known = parts.filter(([, , time]) => time != null);
  const total = known.reduce((sum, [, , time]) => sum + time, 0);
  const pieces = known.map(([state, , time]) =>
    h(`.piece.${state}`, { style: { width: width(time / total) } }),
  );
  const entries = known.map(([state, label, time]) =>
    h("li", {}, h(`span.swatch.${state}`), `${label} `, h("b", {}, seconds(time))),
  );
  return h(".time-bar", {}, h(".pieces", {}, pieces), h("ul.legend", {}, entries));
}

/**
 * The parts for a request's time outside steps. Loading and other models' steps fall in its queue
 * and in its pauses alike, so beside them the rest of those two is one part.
 */
export function waits(queue, paused, loading, otherModels) {
  const outside = loading + otherModels;
  const rest = Math.max(0, queue + (outside ? paused - outside : 0));
  return [
    ["loading", "Loading", loading || null],
    ["held", "Other models", otherModels || null],
    ["waiting", outside && paused ? "Queue and pauses" : "Queue", rest],
    ["paused", "Paused", (!outside && paused) || null],
  ];
}

/** From the `timing` object of a reply. */
export function timingBar(timing) {
  const { queue_ms, paused_ms, load_ms, other_models_ms } = timing;
  const bar = timeBar([
    ...waits(...[queue_ms, paused_ms, load_ms, other_models_ms].map((ms) => ms / 1000)),
    ["prefill", "Prefill", timing.prefill_ms / 1000],
    ["decode", "Decode", timing.decode_ms / 1000 || null],
    ["other", "Other", timing.other_ms / 1000],
  ]);
  if (timing.drafted_tokens) {
    const share = `${count(timing.accepted_tokens)} of ${count(timing.drafted_tokens)}`;
    bar.querySelector(".legend").append(h("li", {}, "Drafts accepted ", h("b", {}, share)));
  }
  return bar;
}

export function queueAgainstInference({ wait, inference, latency }) {
  if (wait?.mean == null || inference?.mean == null) {
    return note(latency?.mean == null ? "No request has finished." : "This server did not say.");
  }
  const rest = latency.mean - wait.mean - inference.mean;
  const bar = timeBar([
    ["waiting", "Queue", wait.mean],
    ["decode", "Inference", inference.mean],
    ["other", "Paused and other", rest > 1e-6 ? rest : null],
  ]);
  return [bar, note(`Of the mean latency, ${seconds(latency.mean)}.`)];
}
