// Says what happened in one step, and why. `now` is that step's snapshot.

import { SAME_MOMENT, search } from "./timeline.js";
import { count, listNames, plural, withShortNames } from "./words.js";

const MAX_NAMED = 5;

/** Such as "A: decode + B: prefill". In a large batch, those who do the same are counted. */
export function batchText(now, index) {
  const each = (rows) => rows.map((row) => `${row.name}: ${row.stateAt(index)}`);
  if (now.batch.length <= MAX_NAMED) return each(now.batch).join(" + ");
  const part = (state) =>
    now[state].length > 2 ? `${now[state].length} × ${state}` : each(now[state]);
  return ["decode", "prefill", "recompute"].flatMap(part).join(" + ");
}

/** The reasons for a step, which Python has put into words. It lists only where they change. */
function reasonsAt({ findings: { reasons } }, index) {
  const [, queued, leftOut] = reasons[search(reasons.length, (n) => reasons[n][0] > index) - 1];
  return { queued: queued && withShortNames(queued), leftOut };
}

export function narrate({ run, steps }, index, now) {
  const step = steps[index];
  const tokens = (rows) => rows.reduce((sum, row) => sum + step.prefill[row.request.id], 0);
  const { queued, leftOut } = reasonsAt(run, index);
  const absent = [...now.paused, ...now.waiting];
  const absence = ({ request: { id } }) => Object.hasOwn(step.left_out, id) && step.left_out[id];
  const isOut = (row) => {
    const at = row.preemptedAt.findLast((each) => each <= index);
    return row.spans.some((span) => span.from <= at && index <= span.to);
  };
  // An older file does not say who has a seat, but whoever has run keeps one until preempted.
  const hasSeat = step.left_out ? absence : (row) => now.paused.includes(row) && !isOut(row);
  const seated = Map.groupBy(absent.filter(hasSeat), (row) => step.left_out && absence(row));
  const inQueue = absent.filter((row) => !hasSeat(row));
  const lost = plural(tokens(now.recompute), "token");
  const sentences = [
    say(now.preempted, "is|are", "paused to make room, with all saved work dropped"),
    say(now.decode, "gets its|each get their", "next token"),
    drafting(step, now.decode),
    now.prefill.length > 2
      ? say(now.prefill, "reads|read", `${plural(tokens(now.prefill), "prompt token")} in all`)
      : now.prefill.map((row) => reading(row, step, index)),
    say(now.recompute, "recomputes|recompute", `${lost} lost in the pause`),
    ...[...seated].map(([why, rows]) =>
      say(rows, "has a seat but sits|have seats but sit", why ? `out, as ${leftOut[why]}` : "out"),
    ),
    say(inQueue, "waits|wait", queued ? `because ${queued}` : "for the next step"),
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
    joins && request.cached_tokens ? ` (and has ${count(request.cached_tokens)} cached)` : "";
  const answers = request.ttft != null && request.arrival + request.ttft <= step.end + SAME_MOMENT;
  const result = answers && request.output_tokens ? ", which gives its first token" : "";
  return `${name} ${joins ? "joins the batch and " : ""}reads ${tokens}${cached}${result}.`;
}
