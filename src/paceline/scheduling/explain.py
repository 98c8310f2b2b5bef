"""Says in plain words, and in milliseconds, what a policy's settings mean on this machine."""

from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS, SchedulerConfig
from paceline.scheduling.cost import StepCost
from paceline.scheduling.targets import (
    PLANNED_SHARE,
    TYPICAL_ANSWER_TOKENS,
    TYPICAL_PROMPT_TOKENS,
    Targets,
    step_limits,
)
from paceline.scheduling.work import Work

_TYPICAL_CONTEXT_TOKENS = TYPICAL_PROMPT_TOKENS + TYPICAL_ANSWER_TOKENS // 2


def explain_policy(config: SchedulerConfig, cost: StepCost) -> list[str]:
    """A few sentences, one a line, for the start-up log."""
    targets = Targets.in_force(config, cost)
    budget = config.max_num_batched_tokens
    streams = min(config.max_num_seqs, budget)
    decode_seconds = cost.seconds(_streams(streams))
    prefill_seconds = cost.seconds(Work().with_chunk(0, budget))
    if config.policy == "deadline":
        return _deadline(config, cost, targets, streams, budget)
    if config.policy == "continuous":
        return [
            "Policy continuous: prompts join the running batch at once, in order of arrival.",
            f"A full step of {budget} tokens takes about {_ms(prefill_seconds)}, which is the gap "
            f"that streams see while a long prompt is read (--gap is {_ms(targets.gap)}).",
        ]
    if config.policy == "static":
        return [
            f"Policy static: batches of up to {config.max_num_seqs} start and end together.",
            f"A step of a full batch takes about {_ms(decode_seconds)}, so a newcomer waits up to "
            f"{_ms(TYPICAL_ANSWER_TOKENS * decode_seconds)} behind answers of "
            f"{TYPICAL_ANSWER_TOKENS} tokens (--ttft is {_ms(targets.ttft)}).",
        ]
    steps = config.max_waiting_tokens
    wait = steps * decode_seconds
    return [
        f"Policy waiting-ratio: streams pause to admit when waiting >= "
        f"{config.waiting_served_ratio:g} x running, or after {steps} decode steps.",
        f"At {_ms(decode_seconds)} a step with {streams} streams, that adds at worst {_ms(wait)} "
        f"of waiting, {wait / targets.ttft:.0%} of --ttft ({_ms(targets.ttft)}).",
        f"Streams pause about {_ms(prefill_seconds)} for every {budget} prompt tokens admitted.",
    ]


def _deadline(
    config: SchedulerConfig, cost: StepCost, targets: Targets, most_streams: int, budget: int
) -> list[str]:
    lines = [
        f"Policy deadline: first token within {_ms(targets.ttft)}, "
        f"then one at least every {_ms(targets.gap)}."
    ]
    for flag, given, default, chosen in (
        ("--ttft", config.ttft, DEFAULT_TTFT_SECONDS, targets.ttft),
        ("--gap", config.gap, DEFAULT_GAP_SECONDS, targets.gap),
    ):
        if given is None and chosen != default:
            lines.append(
                f"Relaxed {flag} from {_ms(default)} to {_ms(chosen)} for as long as steps are "
                f"this slow. Give {flag} to choose your own."
            )
    limits, seconds = step_limits(config, cost, targets), PLANNED_SHARE * targets.gap
    chunk = cost.longest_chunk(_streams(1), 0, budget, seconds)
    if config.preset == "offline" and config.gap is None:
        lines[0] = f"Policy deadline, offline: steps are as full as {budget} tokens allow."
    elif chunk:
        streams = 1
        while streams < min(most_streams, 4096) and cost.seconds(_streams(streams + 1)) <= seconds:
            streams += 1
        lines.append(
            f"Steps beside streams are planned to take {_ms(seconds)}: room for about {streams} "
            f"streams, or one stream and {chunk} prompt tokens."
        )
        if not limits.keeps_gap:
            lines[-1] += " They grow if prompts would wait too long; a --gap that you give is kept."
    else:
        lines.append(
            f"One stream alone takes about {_ms(cost.seconds(_streams(1)))} a token, so this gap "
            "cannot be kept. Steps stay as short as progress allows."
        )
    quiet_seconds = min(cost.seconds(Work().with_chunk(0, budget)), limits.quiet)
    return [*lines, f"With no streams to serve, a step takes up to {_ms(quiet_seconds)}."]


def _streams(count: int) -> Work:
    return Work().with_decodes(count, count * _TYPICAL_CONTEXT_TOKENS)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.0f} ms" if seconds >= 0.01 else f"{1000 * seconds:.2g} ms"
