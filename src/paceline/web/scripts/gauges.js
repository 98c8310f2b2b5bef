// Small pictures of one or two figures. Each also says its figures in words.

import { h, note } from "./dom.js";
import { count, seconds } from "./words.js";

const width = (share) => `${100 * Math.min(1, share || 0)}%`;

export const tile = (label, value, detail) => frame(label, value, null, detail && note(detail));

/** The seats and the cache that were in use in a step. */
export function occupancy({ running, kv_tokens }, settings) {
  return [
    meter("Seats", running, settings.max_num_seqs, "taken"),
    meter("KV cache", kv_tokens, settings.kv_cache_tokens, "used"),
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

/** From the `timing` object of a reply. */
export function timingBar(timing) {
  return timeBar([
    ["waiting", "Queue", timing.queue_ms / 1000],
    ["prefill", "Prefill", timing.prefill_ms / 1000],
    ["decode", "Decode", timing.decode_ms / 1000],
    ["paused", "Paused", timing.paused_ms / 1000 || null],
    ["other", "Other", timing.other_ms / 1000],
  ]);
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
