"""Turns texts to embed or documents to rerank into a request. This runs on the caller's thread."""

import math
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from functools import cached_property
from typing import Any, NamedTuple

from paceline.engine.inputs.params import SamplingParams
from paceline.engine.inputs.prompts import Prompts
from paceline.engine.inputs.submission import Submission
from paceline.errors import ContextExceeded, InvalidRequest
from paceline.models import Model
from paceline.models.description import Pooling
from paceline.models.tokenizer import Frame
from paceline.records import CacheScope, Pooled

MAX_TEXTS = 2048
MAX_TOKENS_IN_ALL = 2**20
# Tokenising takes a hundred times a text's size in memory, so no more of one is read than this
# for each token that the model takes. Ordinary text has about four.
MAX_CHARACTERS_PER_TOKEN = 64

_CHARACTERS_AT_ONCE = 2**18
_NOBODYS = CacheScope()
_ONE_READOUT = SamplingParams(max_tokens=1)
# The names under which sentence-transformers looks for the prompt of each role.
_ROLES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_FOREIGN_IDS = (
    "they seem to come from another tokenizer, so send text instead "
    "(in LangChain, set check_embedding_ctx_length=False)"
)


class _Encoded(NamedTuple):
    tokens: list[int]
    whole: bool  # whether the text was read to its end


class Texts:
    """Checks and tokenises the inputs of a model that pools. It is safe from any thread.

    An error names an item as `field[index]`, counting from `first_index`.
    """

    def __init__(self, model: Model, prompts: Prompts, max_model_len: int) -> None:
        self._model, self._ids, self._max_tokens = model, prompts, max_model_len
        self._pooling = pooling = model.description.pooling or Pooling("embed", "lasttoken")
        self.prompts = pooling.prompts
        self.dimensions = pooling.dense[-1].size if pooling.dense else model.description.hidden_size

    def embedding(
        self,
        inputs: Sequence[str | Sequence[int]],
        id: str,
        received: float,
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        background: bool = False,
        scope: CacheScope = _NOBODYS,
        field: str = "input",
        first_index: int = 0,
    ) -> Submission:
        """Token ids are taken as they stand, with no prompt."""
        self._model.require("embed")
        _check_list(inputs, field)
        if dimensions is not None:
            _check_count(dimensions, "dimensions", self.dimensions)
        frame, prompt = self._frame, self._prompt(prompt_name)
        skipped = 0
        if prompt and not self._pooling.include_prompt:
            skipped = len(frame.before) + len(next(self._encode([prompt])).tokens)
        encoded = self._encode([prompt + each for each in inputs if isinstance(each, str)])
        batch = _Batch(field)
        for index, given in enumerate(inputs, first_index):
            name, is_text = f"{field}[{index}]", isinstance(given, str)
            if prompt_name is not None and prompt and not is_text:
                raise InvalidRequest(f"{name} must be text to take a prompt", field)
            own = next(encoded) if is_text else self._unframed(given, name, field)
            kept = self._space(frame, len(own.tokens), own.whole, truncate, name, field)
            tokens = [*frame.before, *own.tokens[:kept], *frame.after]
            if not tokens:
                raise InvalidRequest(f"{name} is empty; the model needs at least one token", field)
            batch.add(tokens, Pooled(first=min(skipped, len(tokens) - 1) if is_text else 0))
        submission = batch.submission(id, received, background, scope)
        submission.dimensions = dimensions
        return submission

    def reranking(
        self,
        query: str,
        documents: Sequence[str],
        id: str,
        received: float,
        *,
        truncate: bool = False,
        max_document_tokens: int | None = None,
        background: bool = False,
        scope: CacheScope = _NOBODYS,
        field: str = "documents",
        first_index: int = 0,
    ) -> Submission:
        """Each document is read together with the query, as one sequence."""
        self._model.require("rerank")
        _check_text(query, "query", "query")
        _check_list(documents, field)
        for index, document in enumerate(documents, first_index):
            _check_text(document, f"{field}[{index}]", field)
        if max_document_tokens is not None:
            _check_count(max_document_tokens, "max_tokens_per_doc")
        frame, (asked,) = self._frame, self._encode([self._pooling.default_prompt + query])
        self._space(frame, len(asked.tokens), asked.whole, truncate, "query", "query")
        encoder, batch = self._model.description.encoder, _Batch(field)
        has_types = frame.has_types and encoder and encoder.type_count > 1
        for index, (tokens, whole) in enumerate(self._encode(documents), first_index):
            if max_document_tokens is not None:
                tokens, whole = tokens[:max_document_tokens], True
            name = f"{field}[{index}] with the query"
            space = self._space(
                frame, len(asked.tokens) + len(tokens), whole, truncate, name, field
            )
            first, second = _longest_first(len(asked.tokens), len(tokens), space)
            start = [*frame.before, *asked.tokens[:first], *frame.between]
            pair = [*start, *tokens[:second], *frame.after]
            batch.add(pair, Pooled(second_text=len(start) if has_types else None))
        return batch.submission(id, received, background, scope)

    def relevance(self, scores: Sequence[float]) -> list[float]:
        """A reranker's scores from 0 to 1, whether or not its own activation gives that."""
        if self._pooling.dense[-1].activation == "sigmoid":
            return list(scores)
        return [math.exp(min(score, 0)) / (1 + math.exp(-abs(score))) for score in scores]

    @cached_property
    def _frame(self) -> Frame:
        return self._model.tokenizer.frame(pair=self._model.task == "rerank")

    def _prompt(self, name: str | None) -> str:
        if name is None:
            return self._pooling.default_prompt
        known = sorted({*self.prompts, *_ROLES})
        if name not in known:
            rule = f"the prompt's name must be one of {', '.join(known)}"
            raise InvalidRequest(f"{rule}; got {reprlib.repr(name)}", "prompt_name")
        names = [each for each in _ROLES.get(name, (name,)) if each in self.prompts]
        return next(filter(None, map(self.prompts.get, names)), "" if names else self._prompt(None))

    def _encode(self, texts: Sequence[str]) -> Iterator[_Encoded]:
        """A few at a time, so that a request that is refused has not been tokenised in full."""
        most = MAX_CHARACTERS_PER_TOKEN * self._max_tokens
        count = max(1, _CHARACTERS_AT_ONCE // (min(most, max(map(len, texts), default=0)) or 1))
        for first in range(0, len(texts), count):
            given = texts[first : first + count]
            cut = [
                text[:most].lower() if self._pooling.lower_case else text[:most] for text in given
            ]
            for text, tokens in zip(given, self._model.tokenizer.encode_texts(cut), strict=True):
                yield _Encoded(tokens, len(text) <= most)

    def _unframed(self, given: Any, name: str, field: str) -> _Encoded:
        """The model's own tokenizer would have put its frame around them, and another would not."""
        if not _is_list(given):
            raise InvalidRequest(f"{name} must be a string or a list of token ids", field)
        if len(given) > MAX_TOKENS_IN_ALL:
            raise _too_many_tokens(field)
        try:
            tokens = self._ids.token_ids(given, name)
        except InvalidRequest as error:
            raise InvalidRequest(f"{error}. If they are ids, {_FOREIGN_IDS}", field) from None
        before, after = self._frame.before, self._frame.after
        end = len(tokens) - len(after)
        if end < len(before) or tokens[: len(before)] != before or tokens[end:] != after:
            form = ", ".join(map(str, [*before, "...", *after]))
            raise InvalidRequest(
                f"the ids in {name} lack the form [{form}] of this model's; {_FOREIGN_IDS}", field
            )
        return _Encoded(tokens[len(before) : end], whole=True)

    def _space(
        self, frame: Frame, tokens: int, whole: bool, truncate: bool, name: str, field: str
    ) -> int:
        """How many tokens fit in the frame. Those that were given must, or else be truncated."""
        limit = self._max_tokens
        space = limit - len(frame.before) - len(frame.between) - len(frame.after)
        if (whole and tokens <= space) or (truncate and space > 0):
            return space
        tokens += limit - space
        if tokens > limit:
            size = f"{tokens} tokens{'' if whole else ' or more'}"
        else:
            size = f"over {MAX_CHARACTERS_PER_TOKEN * limit} characters"
        raise ContextExceeded(
            f"{name} has {size}, and {self._model.name} takes {limit} tokens; "
            "split it, or set truncate to true",
            field,
            tokens,
            limit,
        )


class _Batch:
    def __init__(self, field: str) -> None:
        self._field, self._tokens = field, 0
        self._texts: list[list[int]] = []
        self._readouts: list[Pooled] = []

    def add(self, tokens: list[int], readout: Pooled) -> None:
        self._tokens += len(tokens)
        if self._tokens > MAX_TOKENS_IN_ALL:
            raise _too_many_tokens(self._field)
        self._texts.append(tokens)
        self._readouts.append(readout)

    def submission(
        self, id: str, received: float, background: bool, scope: CacheScope
    ) -> Submission:
        return Submission(
            id,
            [],
            _ONE_READOUT,
            received,
            background=background,
            scope=scope,
            prompt_field=self._field,
            branches=self._texts,
            pooled=self._readouts,
        )


def _longest_first(first: int, second: int, space: int) -> tuple[int, int]:
    """What is kept of two texts, as transformers cuts a pair: the shorter one up to half."""
    shorter = min(first, second, space // 2)
    return (space - shorter, shorter) if first > second else (shorter, space - shorter)


def _is_list(value: object) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping | Set)


def _check_list(items: Sequence[object], field: str) -> None:
    if not _is_list(items):
        raise InvalidRequest(f"{field} must be a list", field)
    if not 0 < len(items) <= MAX_TEXTS:
        raise InvalidRequest(f"{field} must have 1 to {MAX_TEXTS} items; got {len(items)}", field)


def _check_text(text: object, name: str, field: str) -> None:
    if not isinstance(text, str):
        raise InvalidRequest(f"{name} must be a string; got {reprlib.repr(text)}", field)


def _check_count(value: object, field: str, most: int | None = None) -> None:
    if type(value) is not int or not 1 <= value <= (most or value):
        rule = f"{field} must be a whole number from 1 {f'to {most}' if most else 'up'}"
        raise InvalidRequest(f"{rule}; got {reprlib.repr(value)}", field)


def _too_many_tokens(field: str) -> InvalidRequest:
    rule = f"{field} may have {MAX_TOKENS_IN_ALL} tokens in all"
    return InvalidRequest(f"{rule}; send fewer in each request", field)
