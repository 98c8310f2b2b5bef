"""A tokenizer, chat templates and end tokens from a GGUF file's metadata."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from paceline.errors import PacelineError
from paceline.models.gguf.contents import Contents
from paceline.models.gguf.header import Strings, shown
from paceline.models.gguf.splitting import RULES
from paceline.models.sources.source import Vocabulary

MAX_VOCABULARY_TOKENS = 1_000_000
MAX_TOKEN_BYTES = 2048
MAX_VOCABULARY_BYTES = 16 * 2**20  # of all tokens together
MAX_ADDED_TOKENS_BYTES = 256 * 2**10  # of all that are matched whole; Gemma 3's have 80 KiB
MAX_MERGES = 1_000_000  # Gemma has 515,000

_MAX_CUT_CHARACTERS = 10**8  # in the halves of all tokens, cut in every way; Gemma has 11 million
_KEY = "tokenizer.ggml."
_MODELS = ("gpt2", "llama", "gemma4")  # byte-level; SentencePiece with scores, or with merges
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # ours, and the file's
_PADDING = re.compile(r"\[PAD\d+\]")  # older converters gave these any type

# A checkpoint lists its end tokens, and the converter keeps only one of them.
_END_SPELLINGS = {
    *("<|endoftext|>", "<|im_end|>", "<|end|>"),  # Qwen, SmolLM, LFM2 and Phi
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),  # Llama and Granite
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
}


@dataclass(frozen=True, slots=True)
class Tokens:
    """By id, without the padding at the end, which has no text."""

    spellings: list[str]
    types: np.ndarray

    def ids_of(self, *types: TokenType) -> list[int]:
        return [int(token) for token in np.flatnonzero(np.isin(self.types, types))]


def read_tokens(contents: Contents) -> Tokens:
    strings = contents.get(_KEY + "tokens", Strings)
    _check(len(strings), MAX_VOCABULARY_TOKENS, "tokens")
    sizes = strings.sizes_bytes
    _check(sizes.max(initial=0), MAX_TOKEN_BYTES, "bytes in a token")
    _check(sizes.sum(), MAX_VOCABULARY_BYTES, "bytes of tokens")
    spellings, types = list(strings), _for_each_token(contents, "token_type")
    while spellings and _PADDING.fullmatch(spellings[-1]):
        spellings.pop()
    sizes, types = sizes[: len(spellings)], types[: len(spellings)]
    is_whole = ~np.isin(types, (TokenType.NORMAL, TokenType.BYTE))
    _check(sizes[is_whole].sum(), MAX_ADDED_TOKENS_BYTES, "bytes of added tokens")
    if not (spellings and sizes.all()):
        raise PacelineError(f"{_KEY}tokens is empty, or has a token that is")
    return Tokens(spellings, types)


def read_merges(contents: Contents, tokens: Tokens) -> list[str]:
    """The two halves of each merge, one after another, the first to be made first."""
    if contents.one_of(_KEY + "model", _MODELS) == "llama":
        return _scored_merges(contents, tokens)
    return _listed_merges(contents, tokens)


def read_vocabulary(
    contents: Contents, tokens: Tokens, merges: list[str], path: Path
) -> Vocabulary:
    ids = dict(zip(tokens.spellings, range(len(tokens.spellings)), strict=True))
    if len(ids) < len(tokens.spellings):
        twice = next(text for token, text in enumerate(tokens.spellings) if ids[text] != token)
        raise PacelineError(f'{_KEY}tokens has "{shown(twice)}" twice')
    named = {
        f"{role}_token": tokens.spellings[token]
        for role, key in _ROLES.items()
        if (token := _named_id(contents, tokens, key)) is not None
    }
    if contents.one_of(_KEY + "model", _MODELS) == "gpt2":
        backend, adds_start = _byte_level(contents, ids, merges)
    else:
        backend, adds_start = _sentencepiece(contents, ids, merges, named.get("unk_token")), True
    backend.add_tokens(_added_tokens(contents, tokens))
    if contents.get(_KEY + "add_bos_token", bool, adds_start) and "bos_token" in named:
        start = {"id": "start", "ids": [ids[named["bos_token"]]], "tokens": [named["bos_token"]]}
        backend.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
    templates = {
        name: text
        for name, suffix in {"default": "", "tool_use": ".tool_use"}.items()
        if (text := contents.optional("tokenizer.chat_template" + suffix, str))
    }
    return Vocabulary(path, backend, named, templates)


def read_end_tokens(contents: Contents, tokens: Tokens) -> set[int]:
    whole = {
        tokens.spellings[i]: i for i in tokens.ids_of(TokenType.CONTROL, TokenType.USER_DEFINED)
    }
    ends = _END_SPELLINGS & whole.keys()
    if "<|return|>" in ends:
        ends.discard("<|end|>")  # to gpt-oss it ends only a message, such as the thought
    named = (_named_id(contents, tokens, key) for key in ("eos", "eot", "eom"))
    return {whole[text] for text in ends} | {token for token in named if token is not None}


def _byte_level(
    contents: Contents, ids: dict[str, int], merges: list[str]
) -> tuple[tokenizers.Tokenizer, bool]:
    """And whether it adds a start token, if the file does not say."""
    name = contents.one_of(_KEY + "pre", tuple(RULES))
    # The converter takes Granite's tokenizer for Refact's, which splits at digits too.
    is_granite = contents.get("general.architecture", str).startswith("granite")
    rule = RULES["gpt-2" if is_granite and name == "refact" else name]
    backend = _bpe(ids, merges, ignore_merges=rule.takes_whole_words)
    if contents.get(_KEY + "normalizer.nfc", bool, rule.composes):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, rule.adds_start


def _sentencepiece(
    contents: Contents, ids: dict[str, int], merges: list[str], unknown: str | None
) -> tokenizers.Tokenizer:
    backend = _bpe(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.normalizer = escape = normalizers.Replace(" ", "▁")
    scheme = contents.optional(_KEY + "metaspace.prepend_scheme", str)
    usually = contents.get(_KEY + "model", str) == "llama"
    if contents.get(_KEY + "add_space_prefix", bool, usually) and scheme != "never":
        steps.append(decoders.Strip(" ", 1, 0))
        if scheme in ("first", "always"):  # these add no space where there is one
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        else:  # a space goes before the text, and after each control token
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), escape])
    backend.decoder = decoders.Sequence(steps)
    return backend


def _bpe(ids: dict[str, int], merges: list[str], **options: Any) -> tokenizers.Tokenizer:
    pairs = list(zip(merges[::2], merges[1::2], strict=True))
    try:
        return tokenizers.Tokenizer(models.BPE(ids, pairs, **options))
    except Exception as error:  # the library raises nothing narrower
        raise PacelineError(f"{_KEY}merges do not fit the tokens: {shown(str(error))}") from None


def _listed_merges(contents: Contents, tokens: Tokens) -> list[str]:
    """Each is stored with a space between its halves."""
    merges = contents.get(_KEY + "merges", Strings)
    _check(len(merges), MAX_MERGES, "merges")
    known = set(tokens.spellings)
    halves: list[str] = []
    for merge in merges:
        first, _, second = merge.partition(" ")
        if first + second not in known:  # on which the library may panic
            raise PacelineError(f'{_KEY}merges has "{shown(merge)}", which makes no token')
        halves += (first, second)
    return halves


def _scored_merges(contents: Contents, tokens: Tokens) -> list[str]:
    """SentencePiece joins the two neighbours that make the token with the highest score. So
    every way to cut a token into two others is a merge, and they rank as the tokens do."""
    scores = _for_each_token(contents, "scores")
    normal = np.flatnonzero(tokens.types == TokenType.NORMAL)
    best_first = normal[np.argsort(-scores[normal].astype(float), kind="stable")]
    pieces = [tokens.spellings[token] for token in best_first.tolist()]
    if sum(len(piece) ** 2 for piece in pieces) > _MAX_CUT_CHARACTERS:
        raise PacelineError(f"{_KEY}tokens are far longer than SentencePiece's")
    known = set(pieces)
    halves = (
        half
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[cut:] in known and piece[:cut] in known
        for half in (piece[:cut], piece[cut:])
    )
    merges = list(islice(halves, 2 * MAX_MERGES + 1))
    _check(-(-len(merges) // 2), MAX_MERGES, "or more merges")
    return merges


def _added_tokens(contents: Contents, tokens: Tokens) -> list[AddedToken]:
    """Those that are matched whole. All are control tokens, except the likes of `<think>`."""
    kind = contents.get(_KEY + "model", str)
    controls = {*tokens.ids_of(TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED)}
    added = []
    for token in sorted({*controls, *tokens.ids_of(TokenType.USER_DEFINED)}):
        text = tokens.spellings[token]
        # The converter takes Gemma 4's markers out of the control tokens, so that they are printed.
        special = token in controls or kind == "gemma4"
        # Phi-3's markers swallow the line break that its template puts after them.
        swallows = (
            kind == "llama"
            and contents.get("general.architecture", str) == "phi3"
            and text not in ("<unk>", "<s>", "<|endoftext|>")
        )
        added.append(AddedToken(text, special=special, normalized=False, rstrip=swallows))
    return added


def _named_id(contents: Contents, tokens: Tokens, role: str) -> int | None:
    token = contents.optional(f"{_KEY}{role}_token_id", int)
    # Some files write -1 for none, in 32 bits without a sign.
    return token if token is not None and 0 <= token < len(tokens.spellings) else None


def _for_each_token(contents: Contents, key: str) -> np.ndarray:
    values = contents.get(_KEY + key, np.ndarray)
    if len(values) != len(contents.get(_KEY + "tokens", Strings)):
        raise PacelineError(f"{_KEY}{key} must have a value for each token")
    return values


def _check(count: int, most: int, of: str) -> None:
    if count > most:
        raise PacelineError(f"the vocabulary has {count:,} {of}, and the limit is {most:,}")
