// Says what happened in one step, and why. `now` is that step's snapshot.

import { SAME_MOMENT } from "./timeline.js";
import { LIMITS, count, listNames, plural } from "./words.js";

const MAX_NAMED = 5;

/** Such as "A: decode + B: prefill". In a large batch, those who do the same are counted. */
export function batchText(now, index) {
  const each = (rows) => rows.map((row) => `${row.name}: ${row.stateAt(index)}`);
  if (now.batch.length <= MAX_NAMED) return each(now.batch).join(" + ");
  const part = (state) =>
    now[state].length > 2 ? `${now[state].length} × ${state}` : each(now[state]);
  return ["decode", "prefill", "recompute"].flatMap(part).join(" + ");
}

/** Why the queue was not let in, with the figures that show it. */
export function whyHeld(step, settings) {
  const { policy, kv_cache_tokens: cache, max_num_seqs: seats } = settings;
  if (step.held_by === "seats" && seats) {
    return seats === 1 ? "the only seat is taken" : `all ${count(seats)} seats are taken`;
  }
  if (step.held_by === "memory" && cache) {
    return policy === "waiting-ratio"
      ? "the cache cannot reserve room for the next prompt and its answer"
      : `the next prompt does not fit in the ${count(cache - step.kv_tokens)} free tokens of cache`;
  }
  const reasons = {
    static: "a static batch admits nobody until all of it has finished",
    "waiting-ratio":
      "the streams are paused to admit only when enough have waited, or for long enough",
    deadline: "more work in this step would miss a latency target",
  };
  return (step.held_by === "policy" && reasons[policy]) || LIMITS[step.held_by];
}

export function narrate({ run, steps }, index, now) {
  const step = steps[index];
  const tokens = (rows) => rows.reduce((sum, row) => sum + step.prefill[row.request.id], 0);
  const isOut = (row) => {
    const at = row.preemptedAt.findLast((each) => each <= index);
    return row.spans.some((span) => span.from <= at && index <= span.to);
  };
  const why = whyHeld(step, run.settings);
  const byRatio = run.settings.policy === "waiting-ratio" && now.prefill.length;
  const sitting = now.paused.filter((row) => !isOut(row));
  const whySit = byRatio
    ? "since this policy never mixes prefill with decode"
    : "as the step is full";
  const queued = now.paused.filter((row) => isOut(row) && !now.preempted.includes(row));
  const lost = plural(tokens(now.recompute), "token");
  const sentences = [
    say(now.preempted, "is|are", "paused to make room, with all saved work dropped"),
    say(now.decode, "gets its|each get their", "next token"),
    drafting(step, now.decode),
    now.prefill.length > 2
      ? say(now.prefill, "reads|read", `${plural(tokens(now.prefill), "prompt token")} in all`)
      : now.prefill.map((row) => reading(row, step, index)),
    say(now.recompute, "recomputes|recompute", `${lost} lost in the pause`),
    say(sitting, "sits|sit", `out, ${whySit}`),
    say([...queued, ...now.waiting], "waits|wait", why ? `because ${why}` : "for the next step"),
    say(now.held, "has its answer|have their answers", "but must stay until the batch ends"),
    say(now.finishing, "finishes|finish", "after this step, which frees room for others"),
  ];
  return sentences.flat().filter(Boolean).join(" ");
}

/** `verb` is its singular and its plural, with a bar between them. */
function say(rows, verb, rest) {
  if (!rows.length) return null;
  return `${listNames(rows)} ${verb.split("|")[rows.length > 1 ? 1 : 0]} ${rest}.`;
}

function drafting({ drafts = {} }, streams) {
  const rows = streams.filter((row) => Object.hasOwn(drafts, row.request.id));
  const total = (part) => rows.reduce((sum, row) => sum + drafts[row.request.id][part], 0);
  const tried = `${plural(total(0), "draft token")}, with ${count(total(1))} accepted`;
  return say(rows, "also verifies|also verify", tried);
}

function reading({ name, request, spans }, step, index) {
  const joins = spans.find((span) => span.state === "prefill").from === index;
  const tokens = plural(step.prefill[request.id], joins ? "prompt token" : "more prompt token");
  const cached =
    joins && request.cached_tokens ? ` (${count(request.cached_tokens)} were cached)` : "";
  const answers = request.ttft != null && request.arrival + request.ttft <= step.end + SAME_MOMENT;
  const result = answers ? ", which gives its first token" : "";
  return `${name} ${joins ? "joins the batch and " : ""}reads ${tokens}${cached}${result}.`;
}
