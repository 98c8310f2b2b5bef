"""Text to token ids, and ids back to text one at a time."""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from paceline.errors import InvalidRequest, PacelineError
from paceline.models.control_tokens import ControlTokens
from paceline.models.sources.source import Vocabulary
from paceline.models.template import ChatTemplate, RenderBudget

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 and up, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}

_MOST_PADDING = 1024  # tokens


def whole_characters(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate, which JavaScript leaves of a cut emoji."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class Frame(NamedTuple):
    """The control tokens that the tokenizer puts around a text, or around a pair of texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    has_types: bool  # whether what follows `between` is of the second token type


class Detokenizer:
    """Turns one answer's tokens into text, holding back only a character that is incomplete.

    An answer continues its prompt, so a space at its start is kept.
    """

    __slots__ = ("_decoder", "_token_bytes")

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """The text that this token completes. Bytes that form no character give U+FFFD."""
        return self._decoder.decode(self._token_bytes(token))

    def flush(self) -> str:
        """What was held back, now that no token will complete it."""
        return self._decoder.decode(b"", final=True)


class Tokenizer:
    """A model's tokenizer and chat template. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, generates: bool = True) -> None:
        self._backend, named = vocabulary.backend, vocabulary.named_tokens
        _mark_as_control(self._backend, named)
        self._piece_bytes = _choose_piece_bytes(self._backend, vocabulary.path, generates)
        self._added = self._backend.get_added_tokens_decoder()
        self._known_ids = max(self._backend.get_vocab_size(False), max(self._added, default=0) + 1)
        self._vocab_size = vocab_size
        self._bytes: dict[int, bytes] = {}  # filled on demand, to keep the launch quick
        self.template = ChatTemplate(vocabulary.templates, named)
        self.controls = ControlTokens(self._backend, self.template.text)
        # The control tokens that add no text to an answer, by their spellings.
        self.silent_tokens = {t.content: i for i, t in self._added.items() if t.special}
        self.end_token: int | None = self._backend.token_to_id(named.get("eos_token", ""))

    def encode(self, text: str, add_start: bool = True) -> list[int]:
        """A raw prompt. Its author may write control tokens; a start token is added if usual."""
        return self._encode(self.controls.activate(text), "prompt", add_start=add_start)

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """As `encode` reads them, but without their `frame`."""
        given = [whole_characters(self.controls.activate(text)) for text in texts]
        encodings = self._backend.encode_batch_fast(given, add_special_tokens=False)
        return [self._known(encoding.ids, "input") for encoding in encodings]

    def frame(self, pair: bool) -> Frame:
        encoding = self._backend.encode("a", "a" if pair else None)
        ids, added = encoding.ids, encoding.special_tokens_mask
        start, end = added.index(0), len(ids) - added[::-1].index(0)
        between = [ids[at] for at in range(start, end) if added[at]]
        return Frame(ids[:start], between, ids[end:], has_types=encoding.type_ids[end - 1] == 1)

    def spans(self, text: str) -> Iterator[tuple[int, int, int]]:
        """The tokens that `encode` gives, each with the characters where it starts and stops."""
        (encoding,) = self._backend.encode_batch([self.controls.activate(text)])
        ids = encoding.ids
        shift = 0  # how much longer than their spellings the aliases so far have been
        for seen, token, (start, stop) in zip(
            ids, self.controls.real_ids(ids), encoding.offsets, strict=True
        ):
            start -= shift
            if seen != token:
                spelling = self.token_text(token)
                shift += len(self.controls.activate(spelling)) - len(spelling)
            yield token, max(start, 0), max(stop - shift, 0)

    def decode(self, tokens: Sequence[int]) -> str:
        """The inverse of `encode`, so control tokens are spelled out."""
        known = [token for token in tokens if token < self._known_ids]
        return str(self._backend.decode_batch([known], skip_special_tokens=False)[0])

    def encode_plain(self, text: str) -> list[int]:
        """A piece of a reply. It gets no start token, and a control token's spelling stays text."""
        return self._encode(self.controls.activate_unmarked(text), "text", add_start=False)

    def encode_piece(self, text: str) -> list[int]:
        """The usual tokens whose bytes are exactly `text`, or else one token for each byte."""
        data = text.encode()
        # SentencePiece puts a space before a text, so there the text must follow something.
        for lead in ("", "\n"):
            tokens = self.encode_plain(lead + text)
            for skipped in range(3):
                if b"".join(map(self.token_bytes, tokens[skipped:])) == data:
                    return tokens[skipped:]
        every = list(map(self.token_bytes, range(self._vocab_size)))
        return [every.index(bytes([byte])) for byte in data]  # the tokenizer normalises the text

    def has_marker(self, spelling: str) -> bool:
        """Whether one token was added to the vocabulary for just this text."""
        return any(token.content == spelling for token in self._added.values())

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
        budget: RenderBudget | None = None,
    ) -> str:
        """Text that spells only the template's control tokens, the start token included.

        `tools` are in OpenAI's form. `variables` are further ones for the template, such as
        Qwen3's `enable_thinking`.
        """
        for name in variables.keys() & {"messages", "tools"}:
            raise InvalidRequest(
                f"chat_template_kwargs cannot set {name}; send them as {name}",
                "chat_template_kwargs",
            )
        # Templates test whether a key is there, and would print a null as "None".
        given = [{key: item for key, item in m.items() if item is not None} for m in messages]
        try:
            given, tools, variables = self.controls.hide([given, tools, variables])
            return self.template.render(given, tools, variables, budget)
        except RecursionError:
            raise InvalidRequest("the request is nested too deeply", "messages") from None
        except InvalidRequest as error:
            raise InvalidRequest(self.controls.for_error(str(error)), error.field) from None

    def encode_rendered(self, text: str) -> list[int]:
        """What was added to the text of `render_chat` must have been through `controls.hide`."""
        text = self.controls.reveal(self.controls.activate(text))
        return self._encode(text, "messages", add_start=False)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to an answer: nothing for a control token or an unused id."""
        data = self._bytes.get(token)
        if data is None:
            data = self._bytes[token] = self._look_up_bytes(token)
        return data

    def has_vocabulary_of(self, other: "Tokenizer") -> bool:
        """Added tokens and padding may differ, as they do between a family's sizes."""
        ours, theirs = self._backend.get_vocab(False), other._backend.get_vocab(False)
        ordinary = (
            set(range(min(len(ours), len(theirs)))) - self._added.keys() - other._added.keys()
        )
        alike = all(theirs.get(piece) == id for piece, id in ours.items() if id in ordinary)
        return alike and abs(len(ours) - len(theirs)) <= _MOST_PADDING

    def token_text(self, token: int) -> str:
        r"""A token's name in logprobs: a control token's spelling, and `\xe2` for a stray byte."""
        if token in self._added:
            return str(self._added[token].content)
        return self.token_bytes(token).decode(errors="backslashreplace")

    def detokenizer(self) -> Detokenizer:
        return Detokenizer(self.token_bytes)

    def _encode(self, text: str, field: str, *, add_start: bool) -> list[int]:
        text = whole_characters(text)
        # Unlike `encode`, the batch call lets go of the GIL, so a long prompt stalls no stream.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_start)
        return self._known(encoding.ids, field)

    def _known(self, encoded: list[int], field: str) -> list[int]:
        ids = self.controls.real_ids(encoded)
        if ids and max(ids) >= self._vocab_size:
            raise InvalidRequest(
                f"the model has no weights for the token {self.token_text(max(ids))!r} "
                f"in the {field}",
                field,
            )
        return ids

    def _look_up_bytes(self, token: int) -> bytes:
        if token in self._added:
            added = self._added[token]
            return b"" if added.special else str(added.content).replace("▁", " ").encode()
        # Models pad their vocabulary to a round size, and such ids may be our aliases' by now.
        piece = self._backend.id_to_token(token) if 0 <= token < self._known_ids else None
        return self._piece_bytes(piece) if piece else b""


def _mark_as_control(backend: tokenizers.Tokenizer, named: Mapping[str, str]) -> None:
    """A token with a role is a control token, even where the vocabulary forgets to say so."""
    special = {t.content for t in backend.get_added_tokens_decoder().values() if t.special}
    backend.add_special_tokens(
        [text for text in {*named.values()} - special if backend.token_to_id(text) is not None]
    )


def _choose_piece_bytes(
    backend: tokenizers.Tokenizer, path: Path, generates: bool
) -> Callable[[str], bytes]:
    """How this vocabulary spells bytes. Knowing that, decoding needs no tokens but the newest."""
    decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {"type": "no"}
    steps = {step["type"] for step in decoder.get("decoders", [decoder])}
    kind = type(backend.model).__name__
    if kind == "BPE" and steps == {"ByteLevel"}:
        return _byte_level_bytes
    # If the model writes no text, its pieces are only ever shown one by one.
    if not generates or (kind == "BPE" and steps <= _SENTENCEPIECE_STEPS):
        return _sentencepiece_bytes
    raise PacelineError(
        f"{path} holds a {kind} model with {' and '.join(sorted(steps))} decoding; "
        "only byte-level and SentencePiece-style BPE are supported"
    )


def _byte_level_bytes(piece: str) -> bytes:
    if all(letter in _BYTE_OF_LETTER for letter in piece):
        return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
    return piece.encode()


def _sentencepiece_bytes(piece: str) -> bytes:
    if fallback := _FALLBACK_BYTE.fullmatch(piece):
        return bytes.fromhex(fallback[1])
    return piece.replace("▁", " ").encode()
