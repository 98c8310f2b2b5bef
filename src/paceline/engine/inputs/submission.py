"""What a protocol, a job or the Python API hands to the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.engine.decoding.grammar import Grammar
from paceline.engine.inputs.params import SamplingParams, grammar_of
from paceline.errors import InvalidRequest

if TYPE_CHECKING:
    from paceline.engine.decoding.grammar_matcher import GrammarMatcher


@dataclass(frozen=True, slots=True)
class Question:
    """Tokens to put after a shared prompt, and the tokens whose odds of coming next are wanted."""

    tokens: list[int]
    labels: tuple[int, ...]


@dataclass(slots=True)
class Submission:
    """A request, with no trace of the format that it came in."""

    id: str  # unique among the engine's open requests
    prompt: list[int]  # from `Prompts`, which has checked it
    params: SamplingParams
    received: float  # on the monotonic clock; its timing starts here
    stream: bool = False  # whether to report each token, or only the ending
    background: bool = False
    user: str | None = None
    prompt_field: str = "prompt"  # what an error should call the prompt
    # If there are any, each is a choice of one token, whose `logprobs[0].labels` is its answer.
    questions: tuple[Question, ...] = ()
    # If there are any, each is put after the prompt, which may be empty, and gets `n` choices.
    branches: Sequence[list[int]] = ()
    grammar: Grammar | None = None  # by default, the schema or regex in `params`
    guide: "GrammarMatcher | None" = (
        None  # that grammar, compiled; without it, `Engine.submit` waits for that
    )

    def __post_init__(self) -> None:
        self.grammar = self.grammar or grammar_of(self.params)
        if self.grammar and self.params.ignore_eos:
            rule = f"ignore_eos cannot be used with {self.grammar.field}, which ends the answer"
            raise InvalidRequest(rule, "ignore_eos")

    @property
    def sequences(self) -> int:
        return len(self.questions) or self.params.n * max(len(self.branches), 1)

    @property
    def prompt_tokens(self) -> int:
        """What is shared counts once."""
        own = self.branches or [question.tokens for question in self.questions]
        return len(self.prompt) + sum(map(len, own))
