"""A model with no weights. What it "writes" is given, and goes the way that drawn tokens go."""

import json
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from paceline import SamplingParams
from paceline.engine.decoding.answer import Answer
from paceline.engine.decoding.grammar_matcher import GrammarMatcher, index_vocabulary
from paceline.engine.inputs.chat import Chat
from paceline.engine.inputs.prompts import Prompts
from paceline.models import Tokenizer
from paceline.models.sources.source import Vocabulary

# Tokens that straddle the parts of a call, as those of a real vocabulary do.
MERGES = [('"', "}"), ('"}', "}"), ("}", "}"), ("{", '"'), ("Ġ", '{"'), ("Ċ", "Ċ"), (">", "Ċ")]


def byte_vocabulary(special=(), ordinary=()):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in MERGES]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(ordinary))
    return backend


def staged(template, backend, end):
    named, size = {"eos_token": end, "bos_token": "<s>"}, backend.get_vocab_size()
    return Stage(Tokenizer(Vocabulary(Path(), backend, named, {"default": template}), size), size)


class Stage:
    def __init__(self, tokenizer, vocab_size):
        self.tokenizer = tokenizer
        self.description = SimpleNamespace(vocab_size=vocab_size)
        self.end_tokens = frozenset([tokenizer.end_token])
        self.end = tokenizer.token_text(tokenizer.end_token)
        self.chat = Chat(self.tokenizer, Prompts(self, 10**6))

    def require(self, task):
        assert task == "generate"

    @cached_property
    def index(self):
        return index_vocabulary(self)

    def prompt(self, conversation):
        return self.tokenizer.decode(self.chat.prompt(conversation).tokens)

    def tokens(self, reply):
        """Unlike a prompt's, they have no space that SentencePiece would put before a text."""
        silent, encode = self.tokenizer.silent_tokens, self.tokenizer.encode_piece
        runs = re.split(f"({'|'.join(map(re.escape, silent))})", reply)
        return [t for run in runs if run for t in ([silent[run]] if run in silent else encode(run))]

    def text(self, tokens):
        spell = self.tokenizer
        return b"".join(
            spell.token_bytes(t) or spell.token_text(t).encode() for t in tokens
        ).decode()

    def submission(self, conversation, **params):
        return self.chat.submission(conversation, SamplingParams(**params), "id", 0)

    def replay(self, conversation, reply, **params):
        """The choice that a text gives, once its grammar has allowed each of its tokens."""
        tokens = self.tokens(reply) if isinstance(reply, str) else list(reply)

        def pick(allowed):
            if not tokens or allowed is None or tokens[0] in allowed:
                return tokens.pop(0) if tokens else None
            # Where the grammar leaves no choice of text, it also chooses how that is cut.
            rest, forced = self.text(tokens), self.tokenizer.token_text(int(allowed[0]))
            if len(allowed) > 1 or not rest.startswith(forced):
                raise Barred(self.tokenizer.token_text(tokens[0]))
            tokens[:] = self.tokens(rest.removeprefix(forced))
            return int(allowed[0])

        return self.run(self.submission(conversation, **params), pick)

    def run(self, submission, pick):
        """`pick` is given the tokens that are allowed, or None for all, until it returns None."""
        grammar = submission.grammar
        matcher = grammar and GrammarMatcher.start(grammar, self.index).copy()
        answer, deltas = Answer(0, submission, self), []
        while (token := pick(matcher and _tokens_of(matcher.allowed))) is not None:
            deltas.append(answer.push(token, None))
            if answer.stopped:
                break
            if matcher:
                matcher.advance(token)
        answer.finish(deltas[-1])
        choice = answer.choice()
        assert gist_of_stream(deltas) == gist(choice)
        return choice


class Barred(Exception):
    """The grammar does not allow a token."""


def _tokens_of(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))


def gist(choice):
    calls = [(call.name, call.arguments) for call in choice.tool_calls]
    return choice.reasoning or "", choice.text, calls


def gist_of_stream(deltas):
    calls = {}
    for piece in (piece for delta in deltas for piece in delta.tool_calls):
        assert (piece.name is None) == (piece.id is None) == (piece.index in calls)
        name, arguments = calls.get(piece.index, (piece.name, ""))
        calls[piece.index] = name, arguments + piece.arguments
    thought, text = ("".join(getattr(d, key) for d in deltas) for key in ("reasoning", "text"))
    return thought, text, list(calls.values())


def parsed_calls(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]


def with_turn(conversation, choice, result="Sunny"):
    """The conversation as a client sends it next, with ids of the client's own."""
    turn = len(conversation.messages)
    calls = [
        {"id": f"toolu_{turn}-{at}", "function": {"name": c.name, "arguments": c.arguments}}
        for at, c in enumerate(choice.tool_calls)
    ]
    said = {"role": "assistant", "content": choice.text, "reasoning": choice.reasoning}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls]
    messages = [*conversation.messages, said | {"tool_calls": calls}, *results]
    return replace(conversation, messages=messages)
