"""A model with no weights. What it "writes" is given, and goes the way that drawn tokens go."""

import json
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


class Stage:
    def __init__(self, template, backend, ends, **named):
        size, end_tokens = backend.get_vocab_size(), frozenset(map(backend.token_to_id, ends))
        named = {"eos_token": ends[0]} | named
        self.tokenizer = Tokenizer(Vocabulary(Path(), backend, named, {"default": template}), size)
        self.description, self.end_tokens = SimpleNamespace(vocab_size=size), end_tokens
        self.end = ends[0]
        self.chat = Chat(self.tokenizer, Prompts(self, 10**6))

    @cached_property
    def index(self):
        return index_vocabulary(self)

    def prompt(self, conversation):
        return self.tokenizer.decode(self.chat.prompt(conversation).tokens)

    def tokens(self, reply):
        return self.tokenizer.encode(reply, add_start=False)

    def submission(self, conversation, **params):
        return self.chat.submission(conversation, SamplingParams(**params), "id", 0)

    def replay(self, conversation, reply, **params):
        """The choice that a text gives, once its grammar has allowed each of its tokens."""
        tokens = iter(self.tokens(reply) if isinstance(reply, str) else reply)

        def pick(allowed):
            token = next(tokens, None)
            if token is not None and allowed is not None and token not in allowed:
                raise Barred(self.tokenizer.token_text(token))
            return token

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
