"""What a protocol, a job or the Python API hands to the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from paceline.engine.decoding.forms.expected import Expected
from paceline.engine.decoding.grammar import Grammar
from paceline.engine.inputs.params import SamplingParams, grammar_of
from paceline.errors import InvalidRequest
from paceline.records import CacheScope, Pooled

if TYPE_CHECKING:
    from paceline.engine.decoding.grammar_matcher import GrammarMatcher


@dataclass(slots=True)
class Submission:
    """A request, with no trace of the format that it came in."""

    id: str  # unique among the engine's open requests
    prompt: list[int]  # from `Prompts`, which has checked it
    params: SamplingParams
    received: float  # on the monotonic clock; its timing starts here
    stream: bool = False  # whether to report each token, or only the ending
    background: bool = False
    scope: CacheScope = field(default_factory=CacheScope)
    prompt_field: str = "prompt"  # what an error should call the prompt
    frequency_as_share: bool = False  # see `Draw`
    # If there are any, each is put after the prompt, which may be empty, and gets `n` choices.
    branches: Sequence[list[int]] = ()
    # A decision has these: for each branch, the tokens whose odds of coming next are wanted. They
    # come back as that choice's `logprobs[0].labels`.
    labels: Sequence[tuple[int, ...]] = ()
    pooled: Sequence[Pooled] = ()  # from `Texts`: each branch is a text, and ends in a vector
    dimensions: int | None = None  # how many of each vector's values are wanted
    grammar: Grammar | None = None  # by default, the schema or regex in `params`
    expected: Expected | None = None  # if the answer may have a thought or tool calls
    matcher: "GrammarMatcher | None" = None  # without it, `Engine.submit` waits for it to compile

    def __post_init__(self) -> None:
        self.grammar = self.grammar or grammar_of(self.params)
        if self.grammar and self.params.ignore_eos:
            rule = f"ignore_eos cannot be used with {self.grammar.field}, which ends the answer"
            raise InvalidRequest(rule, "ignore_eos")

    @property
    def sequences(self) -> int:
        return self.params.n * max(len(self.branches), 1)

    @property
    def prompt_tokens(self) -> int:
        """What is shared counts once."""
        return len(self.prompt) + sum(map(len, self.branches))
