"""How long a step takes. One model serves both the deadline policy and the simulator."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from statistics import median
from typing import Self

from paceline.errors import PacelineError
from paceline.records import Row


def is_decode(row: Row) -> bool:
    """Whether a row extends an answer by one token. All else is prefill, recomputation included."""
    return row.count == 1 and row.start >= row.prompt_tokens and row.readout is not None


@dataclass(slots=True)
class Work:
    """The amounts in a step that its time depends on."""

    prompt_tokens: int = 0
    decode_tokens: int = 0
    context_tokens: int = 0
    attention_pairs: int = 0
    # Prompt tokens whose logprobs are wanted. Each needs its logits, and so costs as a decode does.
    scored_tokens: int = 0

    def add_row(self, row: Row) -> None:
        start, count = row.start, row.count
        self.context_tokens += start
        if is_decode(row):
            self.decode_tokens += 1
            self.attention_pairs += start + 1
        else:
            self.attention_pairs += count * start + count * (count + 1) // 2
            self.prompt_tokens += count
            self.scored_tokens += count * (row.prompt_logprobs is not None)

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Work":
        work = Work()
        for row in rows:
            work.add_row(row)
        return work

    def with_chunk(self, start: int, count: int, scored: bool = False) -> "Work":
        """This, and `count` prompt tokens that follow `start` cached ones."""
        return Work(
            self.prompt_tokens + count,
            self.decode_tokens,
            self.context_tokens + start,
            self.attention_pairs + count * start + count * (count + 1) // 2,
            self.scored_tokens + count * scored,
        )

    def with_decodes(self, count: int, context_tokens: int) -> "Work":
        """This, and `count` streams that have `context_tokens` cached between them."""
        return Work(
            self.prompt_tokens,
            self.decode_tokens + count,
            self.context_tokens + context_tokens,
            self.attention_pairs + context_tokens + count,
            self.scored_tokens,
        )


Sample = tuple[Work, float]  # a step, and the seconds that it took


@dataclass(slots=True)
class StepCost:
    """Seconds for each thing in a step."""

    step: float = 0.0  # every step
    prefill_step: float = 0.0  # a step with any prompt work
    prompt_token: float = 0.0
    decode_token: float = 0.0
    context_token: float = 0.0  # each cached token read, once a sequence
    attention_pair: float = 0.0  # each new token times each token that it attends to
    # The least that a step's tokens cost together. The weights are read while they are multiplied,
    # so the first few tokens hide behind the time that the reading takes.
    weight_read: float = 0.0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read terms such as `step=1,prefill_step=2`. Those left out cost nothing."""
        terms: dict[str, object] = {}
        for part in filter(str.strip, text.split(",")):
            name, equals, value = (piece.strip() for piece in part.partition("="))
            if not equals:
                raise PacelineError(f"a step cost is terms such as step=0.005; got {part!r}")
            if name in terms:
                raise PacelineError(f"the step cost gives {name} twice")
            terms[name] = value
        return cls.from_terms(terms)

    @classmethod
    def from_terms(cls, terms: Mapping[str, object]) -> Self:
        cost = cls(**{name: _checked_term(name, value) for name, value in terms.items()})
        if not any(cost.terms().values()):
            raise PacelineError("the step cost needs a term above zero, such as step=0.005")
        return cost

    def terms(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in TERMS}

    def __str__(self) -> str:
        return ",".join(f"{name}={value:.4g}" for name, value in self.terms().items() if value)

    def seconds(self, work: Work) -> float:
        prompt, decode = self._token_seconds(work)
        return (
            self.step
            + (self.prefill_step if work.prompt_tokens else 0.0)
            + (prompt + decode if prompt + decode > self.weight_read else self.weight_read)
            + self.context_token * work.context_tokens
            + self.attention_pair * work.attention_pairs
        )

    def overhead(self, start: int) -> float:
        """What each chunk of a prompt costs however short it is, after `start` cached tokens."""
        return self.step + self.prefill_step + self.context_token * start

    def decode_seconds(self, count: int, context_tokens: int) -> float:
        """What `count` streams add to a step that has too many tokens to hide any."""
        per_token = self.context_token + self.attention_pair
        return (self.decode_token + self.attention_pair) * count + per_token * context_tokens

    def chunk_seconds(self, start: int, count: int, scored: bool = False) -> float:
        """What `count` prompt tokens add to such a step, after `start` cached ones."""
        pairs = count * start + count * (count + 1) // 2
        token = self.decode_token if scored else self.prompt_token
        return token * count + self.attention_pair * pairs

    def longest_chunk(
        self, work: Work, start: int, most: int, seconds: float, scored: bool = False
    ) -> int:
        """How many prompt tokens, up to `most`, can join `work` in a step of `seconds`."""
        spare = seconds - (
            self.step
            + self.prefill_step
            + self.context_token * (work.context_tokens + start)
            + self.attention_pair * work.attention_pairs
        )
        tokens = sum(self._token_seconds(work))
        token = self.decode_token if scored else self.prompt_token
        # The attention of n more tokens takes `attention * n + attention_pair * n**2 / 2`.
        attention = self.attention_pair * (start + 0.5)
        count = _largest_root(self.attention_pair, attention + token, spare - tokens)
        if self.weight_read > tokens:
            count = min(
                count, _largest_root(self.attention_pair, attention, spare - self.weight_read)
            )
        return most if count >= most else int(count)

    def refined(self, work: Work, seconds: float) -> "StepCost":
        """Move a little towards a step that did `work` in `seconds`.

        Every term moves together, which follows a machine that speeds up or slows down, and each
        moves further by its share of this step, which corrects their proportions. The error is
        clipped, so that one stall teaches little.
        """
        predicted = self.seconds(work)
        if predicted <= 0 or seconds <= 0 or abs(seconds - predicted) < _EXACT_SECONDS:
            return self
        error = max(-_MOST_ERROR, min(_MOST_ERROR, math.log(seconds / predicted)))
        together, apart = 1 + _RATE_TOGETHER * error, _RATE_APART * error / predicted
        prompt, decode = self._token_seconds(work)
        read = self.weight_read if self.weight_read > prompt + decode else 0.0
        if read:
            prompt = decode = 0.0
        prefill = self.prefill_step if work.prompt_tokens else 0.0
        context = self.context_token * work.context_tokens
        attention = self.attention_pair * work.attention_pairs
        return StepCost(
            self.step * (together + apart * self.step),
            self.prefill_step * (together + apart * prefill),
            self.prompt_token * (together + apart * prompt),
            self.decode_token * (together + apart * decode),
            self.context_token * (together + apart * context),
            self.attention_pair * (together + apart * attention),
            self.weight_read * (together + apart * read),
        )

    def matched(self, samples: Sequence[Sample]) -> "StepCost":
        """This, scaled to take as long over `samples` as they took, with prompts and without.

        `refined` follows the typical step, which is what a deadline needs. A queue grows with the
        mean, and the mean is longer, because whatever else the machine does only adds time.
        """
        timed = [(work, self.seconds(work), took) for work, took in samples]
        timed = [(work, predicted, took) for work, predicted, took in timed if predicted > 0]
        if not timed:
            return self
        longest = _LONGEST_STALL * median(took / predicted for _, predicted, took in timed)

        def factor(steps: list[tuple[Work, float, float]]) -> float:
            took = sum(min(took, longest * predicted) for _, predicted, took in steps)
            return took / sum(predicted for _, predicted, _ in steps)

        prompts = [each for each in timed if each[0].prompt_tokens]
        streams = [each for each in timed if not each[0].prompt_tokens]
        cost = self.scaled(factor(streams if len(streams) >= _FEWEST_STEPS else timed))
        own = sum(cost.prompt_token * work.prompt_tokens for work, _, _ in prompts)
        if len(prompts) < _FEWEST_STEPS or not own:
            return cost
        took = factor(prompts) * sum(predicted for _, predicted, _ in prompts)
        missing = took - sum(cost.seconds(work) for work, _, _ in prompts)
        return replace(cost, prompt_token=cost.prompt_token * max(0.5, 1 + missing / own))

    def scaled(self, factor: float) -> "StepCost":
        return StepCost(**{name: factor * value for name, value in self.terms().items()})

    def _token_seconds(self, work: Work) -> tuple[float, float]:
        """The parts of a step that `prompt_token` and `decode_token` account for."""
        return (
            self.prompt_token * (work.prompt_tokens - work.scored_tokens),
            self.decode_token * (work.decode_tokens + work.scored_tokens),
        )


TERMS = tuple(term.name for term in fields(StepCost))

_EXACT_SECONDS = 1e-8  # as in a simulation with no noise, which has nothing to teach
_MOST_ERROR = 0.4
_RATE_TOGETHER = 0.03
_RATE_APART = 0.1
_LONGEST_STALL = 5  # times the usual; beyond it the machine was asleep, not busy
_FEWEST_STEPS = 5  # of one kind, to say anything about that kind


def _largest_root(a: float, b: float, limit: float) -> float:
    """The largest n, or else 0, for which `a * n**2 / 2 + b * n` is within `limit`."""
    if limit < 0:
        return 0
    divisor = b + math.sqrt(b * b + 2 * a * limit)
    return 2 * limit / divisor if divisor else math.inf


def _checked_term(name: str, value: object) -> float:
    if name not in TERMS:
        close = difflib.get_close_matches(name, TERMS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(TERMS)}"
        raise PacelineError(f"the step cost has no term called {name!r}; {hint}")
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= 1e6:
        raise PacelineError(
            f"the step cost's {name} must be a number of seconds from 0 to 1000000; got {value!r}"
        )
    return seconds
