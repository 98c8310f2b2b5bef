// The numbers behind the charts, from a run file.

/**
 * Means over `slices` equal parts of the time from `start` to `end`. All but `memory` come from the
 * requests, so a run needs no steps for them. An answer's tokens are spread evenly over its time.
 */
export function overTime(run, start, end, slices) {
  const width = (end - start) / slices || 1;
  const [waiting, running, tokens, memory] = [0, 0, 0, 0].map(() => Array(slices).fill(0));
  const add = (means, from, to, level) => {
    const [a, b] = [from, to].map((time) => Math.max(0, Math.min(slices, (time - start) / width)));
    for (let n = Math.floor(a); n < b; n++)
      means[n] += level * (Math.min(b, n + 1) - Math.max(a, n));
  };
  for (const request of [...run.requests, ...(run.open ?? [])]) {
    const { arrival, wait, ttft } = request;
    const latency = request.latency ?? request.ended_after;
    if (request.failure && latency == null) continue; // it was never let in
    const ended = latency == null ? (run.measurement?.now ?? end) : arrival + latency;
    const began = Math.min(ended, arrival + (wait ?? ttft ?? (request.latency == null ? Infinity : 0)));
    const answering = ttft != null && arrival + ttft < ended - 1e-6 ? arrival + ttft : began;
    add(waiting, arrival, began, 1);
    add(running, began, ended, 1);
    if (ended > answering)
      add(tokens, answering, ended, request.output_tokens / (ended - answering));
  }
  for (const step of run.steps ?? []) add(memory, step.start, step.end, step.kv_tokens ?? 0);
  const times = waiting.map((_, n) => start + (n + 0.5) * width);
  return { times, waiting, running, tokens, memory };
}

export const RANKS = Array.from({ length: 101 }, (_, rank) => rank);

/** Each of RANKS for one field of the judged tier's requests that were served, by nearest rank. */
export function percentiles(run, field) {
  const served = run.requests.filter(
    (request) =>
      request.service_tier === run.findings.tier && !request.failure && request[field] != null,
  );
  const values = Float64Array.from(served, (request) => request[field]).sort();
  return RANKS.map(
    (rank) => values[Math.max(0, Math.ceil((values.length * rank) / 100) - 1)] ?? null,
  );
}
