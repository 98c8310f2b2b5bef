"""Follows an answer through a grammar, token by token, with llguidance."""

import re
import time
from typing import Self

import llguidance

from paceline.engine.decoding.grammar import Grammar, mended
from paceline.engine.decoding.thought_limit import ThoughtLimit
from paceline.errors import InvalidRequest
from paceline.models import Model

_LIMITS = llguidance.LLParserLimits(
    verbose_errors=False,  # or an error would quote the answer
    max_items_in_row=10_000,  # each of 512 tools can start a call in a dozen ways
)
_MAX_REASON_CHARACTERS = 200


def index_vocabulary(model: Model) -> llguidance.LLTokenizer:
    """The index holds its `_Vocabulary` from Rust, where the garbage collector cannot follow. A
    reference back from there would keep both, and the tokenizer, for ever."""
    vocabulary = _Vocabulary(model)
    wrapper = llguidance.TokenizerWrapper(vocabulary)
    return llguidance.LLTokenizer(wrapper, eos_token=vocabulary.special_token_ids)


class _Vocabulary:
    """Our tokenizer as llguidance takes one, so that it judges the very bytes that are sent."""

    bos_token_id = None

    def __init__(self, model: Model) -> None:
        size = model.description.vocab_size
        self.special_token_ids = ends = sorted(t for t in model.end_tokens if t < size)
        if not ends:
            raise InvalidRequest("this model has no end token, so it cannot follow a grammar")
        self.eos_token_id = ends[0]
        self.tokens = [model.tokenizer.token_bytes(token) for token in range(size)]
        self._tokenizer = model.tokenizer

    def __call__(self, data: bytes) -> list[int]:
        """Where a grammar leaves no choice of text, the model's usual tokens for it are forced."""
        return self._tokenizer.encode_piece(data.decode())


class GrammarMatcher:
    """One answer's place in its grammar. One thread at a time may advance it."""

    def __init__(
        self, matcher: llguidance.LLMatcher, field: str, limit: ThoughtLimit | None
    ) -> None:
        self._matcher = matcher
        self._limit = limit and limit.copy()
        self._field = field
        self.allowed = b""  # the tokens that may come next, one bit each
        self.seconds = 0.0  # the most that a recent token has taken

    @classmethod
    def start(cls, grammar: Grammar, vocabulary: llguidance.LLTokenizer) -> Self:
        """Compile a grammar. That can take seconds, during which other threads run."""
        matcher = llguidance.LLMatcher(vocabulary, grammar.lark, log_level=0, limits=_LIMITS)
        if matcher.is_error() and (lark := mended(grammar, refusal).lark) != grammar.lark:
            matcher = llguidance.LLMatcher(vocabulary, lark, log_level=0, limits=_LIMITS)
        if grammar.begun and not matcher.is_error():
            matcher.consume_tokens(vocabulary.tokenize_str(grammar.begun))
            if matcher.is_error():
                rule = f"the message that is continued does not fit {grammar.field}"
                raise InvalidRequest(rule, "messages")
        started = cls(matcher, grammar.field, grammar.thought_limit)
        started.advance(None)
        return started

    def copy(self) -> Self:
        twin = type(self)(self._matcher.deep_copy(), self._field, self._limit)
        twin.allowed, twin.seconds = self.allowed, self.seconds
        return twin

    def advance(self, token: int | None) -> None:
        """Move past a token, or to the start. Raises `InvalidRequest` if there is no way on."""
        began = time.thread_time()
        if token is not None:
            self._matcher.consume_token(token)
            if self._limit:
                self._limit.push(token)
        self.allowed = self._matcher.compute_bitmask()
        if self._limit and (closing := self._limit.forced()) is not None:
            self.allowed = _only(closing, self.allowed)
        self.seconds = max(time.thread_time() - began, 0.9 * self.seconds)
        # A matcher that has failed allows the end token, which would pass a fragment off as valid.
        if self._matcher.is_error():
            reason = _reason(self._matcher.get_error())
            raise InvalidRequest(f"{self._field} cannot be enforced: {reason}", self._field)


def _only(token: int, allowed: bytes) -> bytes:
    """A mask of just that token. In the middle of a character it is not allowed, and must wait."""
    bit = 1 << token
    return bit.to_bytes(len(allowed), "little") if allowed[token // 8] >> token % 8 & 1 else allowed


def refusal(lark: str) -> str | None:
    """Why llguidance does not take a grammar, if it does not."""
    error = llguidance.LLMatcher.validate_grammar(lark, limits=_LIMITS)
    return _reason(error) if error else None


def _reason(error: str) -> str:
    """llguidance's message, less its quotation of a grammar that the user never saw."""
    message = re.split(r"\n +\d+ \| |\n<non-verbose/>", error)[0]
    message = re.sub(r"^(at )?\d+\(\d+\): ", "", message)
    lines = [line[:_MAX_REASON_CHARACTERS] for line in message.strip().splitlines()]
    reason = lines[-1].removeprefix("error: ") if "regex parse" in message else " ".join(lines[:3])
    return "no text can satisfy it" if reason == "NoExtensionBias" else reason
