"""How long a step takes. One model serves both the deadline policy and the simulator."""

import difflib
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from statistics import median
from typing import Self

from paceline.errors import PacelineError
from paceline.scheduling.work import Work, attention_pairs

Sample = tuple[Work, float]  # a step, and the seconds that it took


@dataclass(frozen=True, slots=True)
class Sparsity:
    """What a model lets a step leave out. It follows from the shape, and is not measured."""

    window: float = 0  # tokens
    window_share: float = 0.0  # of attention's work, that is in layers which see only the window
    expert_share: float = 0.0  # of the layers' weights, that are in routed experts
    expert_chance: float = 0.0  # that a token goes to a given expert

    def visible(self, tokens: float, readers: int) -> float:
        """Of `tokens` that lie before `readers` between them, how many the mean layer reads."""
        return tokens - self.window_share * max(0, tokens - self.window * readers)

    def weights_read(self, tokens: int) -> float:
        """The share that a step of this many tokens is expected to need."""
        return 1 - self.expert_share * (1 - self.expert_chance) ** tokens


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
    state: float = 0.0  # each recurrent state written: one for a row, and one for each draft token
    draft_token: float = 0.0  # added to `weight_read`, since no token hides altogether
    sparsity: Sparsity | None = None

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
        checked = {name: _checked_term(name, value) for name, value in terms.items()}
        shape = {name: checked.pop(name) for name in _SPARSITY_TERMS if name in checked}
        cost = cls(**checked, sparsity=Sparsity(**shape) if shape else None)
        if not any(cost.terms().values()):
            raise PacelineError("the step cost needs a term above zero, such as step=0.005")
        return cost

    def terms(self) -> dict[str, float]:
        """Those that are seconds."""
        return {name: getattr(self, name) for name in TERMS}

    def as_given(self) -> dict[str, float]:
        """All that `from_terms` needs to make this cost again."""
        terms = self.terms() | (asdict(self.sparsity) if self.sparsity else {})
        return {name: value for name, value in terms.items() if value}

    def __str__(self) -> str:
        return ",".join(f"{name}={value:.4g}" for name, value in self.as_given().items())

    def seconds(self, work: Work) -> float:
        tokens = sum(self._token_seconds(work))
        context, pairs, weights = self.amounts_read(work)
        return (
            self.step
            + (self.prefill_step if work.prompt_tokens else 0.0)
            + max(tokens, self.weight_read * weights + self.draft_token * work.draft_tokens)
            + self.context_token * context
            + self.attention_pair * pairs
            + self.state * (work.rows + work.draft_tokens)
        )

    def amounts_read(self, work: Work) -> tuple[float, float, float]:
        """What `context_token`, `attention_pair` and `weight_read` are paid for."""
        if not (sparsity := self.sparsity):
            return work.context_tokens, work.attention_pairs, 1.0
        tokens = work.prompt_tokens + work.decode_tokens
        return (
            sparsity.visible(work.context_tokens, work.rows),
            sparsity.visible(work.attention_pairs, tokens),
            sparsity.weights_read(tokens),
        )

    def overhead(self, start: int) -> float:
        """What each chunk of a prompt costs however short it is, after `start` cached tokens."""
        context = self.sparsity.visible(start, 1) if self.sparsity else start
        return self.step + self.prefill_step + self.state + self.context_token * context

    def decode_seconds(self, start: int) -> float:
        """What a stream adds to a step that has too many tokens to hide any."""
        context = self.sparsity.visible(start, 1) if self.sparsity else start
        attention = (self.context_token + self.attention_pair) * context + self.attention_pair
        return self.decode_token + self.state + attention

    def chunk_seconds(self, start: int, count: int, scored: bool = False) -> float:
        """What `count` prompt tokens add to such a step, after `start` cached ones."""
        pairs = attention_pairs(start, count)
        visible = self.sparsity.visible(pairs, count) if self.sparsity else pairs
        token = self.decode_token if scored else self.prompt_token
        return token * count + self.attention_pair * visible

    def longest_chunk(
        self, work: Work, start: int, most: int, seconds: float, scored: bool = False
    ) -> int:
        """How many prompt tokens, up to `most`, can join `work` in a step of `seconds`."""
        if self.sparsity:  # there is no closed form

            def step_seconds(count: int) -> float:
                return self.seconds(work.with_chunk(start, count, scored))

            return bisect_right(range(1, most + 1), seconds, key=step_seconds)
        spare = seconds - (
            self.step
            + self.prefill_step
            + self.state * (work.rows + 1)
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
        context, pairs, weights = self.amounts_read(work)
        read, draft_token = self.weight_read * weights, self.draft_token * together
        if read + self.draft_token * work.draft_tokens <= prompt + decode:
            read = 0.0
        else:
            prompt = decode = 0.0
            if work.draft_tokens:
                # It is a small share of the step, yet it decides whether drafts pay. So it takes
                # a part of the error itself, up to where a draft would not hide at all.
                draft_token += _RATE_DRAFT * error * predicted / work.draft_tokens
                draft_token = max(0.0, min(draft_token, self.decode_token))
        prefill = self.prefill_step if work.prompt_tokens else 0.0
        states = self.state * (work.rows + work.draft_tokens)
        return StepCost(
            self.step * (together + apart * self.step),
            self.prefill_step * (together + apart * prefill),
            self.prompt_token * (together + apart * prompt),
            self.decode_token * (together + apart * decode),
            self.context_token * (together + apart * (self.context_token * context)),
            self.attention_pair * (together + apart * (self.attention_pair * pairs)),
            self.weight_read * (together + apart * read),
            self.state * (together + apart * states),
            draft_token,
            self.sparsity,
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
        scaled = {name: factor * value for name, value in self.terms().items()}
        return StepCost(**scaled, sparsity=self.sparsity)

    def _token_seconds(self, work: Work) -> tuple[float, float]:
        """The parts of a step that `prompt_token` and `decode_token` account for."""
        return (
            self.prompt_token * (work.prompt_tokens - work.scored_tokens),
            self.decode_token * (work.decode_tokens + work.scored_tokens),
        )


TERMS = tuple(term.name for term in fields(StepCost) if term.name != "sparsity")
_SPARSITY_TERMS = {
    "window": ("a number of tokens", 2**31),
    "window_share": ("a share", 1),
    "expert_share": ("a share", 1),
    "expert_chance": ("a share", 1),
}

_EXACT_SECONDS = 1e-8  # as in a simulation with no noise, which has nothing to teach
_MOST_ERROR = 0.4
_RATE_TOGETHER = 0.03
_RATE_APART = 0.1
_RATE_DRAFT = 0.08
_LONGEST_STALL = 5  # times the usual; beyond it the machine was asleep, not busy
_FEWEST_STEPS = 5  # of one kind, to say anything about that kind


def _largest_root(a: float, b: float, limit: float) -> float:
    """The largest n, or else 0, for which `a * n**2 / 2 + b * n` is within `limit`."""
    if limit < 0:
        return 0
    divisor = b + math.sqrt(b * b + 2 * a * limit)
    return 2 * limit / divisor if divisor else math.inf


def _checked_term(name: str, value: object) -> float:
    if name not in (known := (*TERMS, *_SPARSITY_TERMS)):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
        raise PacelineError(f"the step cost has no term called {name!r}; {hint}")
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    what, most = _SPARSITY_TERMS.get(name, ("a number of seconds", 1_000_000))
    if not 0 <= number <= most:
        raise PacelineError(
            f"the step cost's {name} must be {what} from 0 to {most}; got {value!r}"
        )
    return number
