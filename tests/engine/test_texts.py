"""Requests that end in vectors, from their checks to their steps."""

import time

import numpy as np
import pytest

from paceline import LLM, SamplingParams
from paceline.engine.inputs import texts
from paceline.engine.inputs.submission import Submission
from paceline.engine.launch import summary
from paceline.errors import ContextExceeded, InvalidRequest
from tests.models.pooled import TEXTS, complete, embed, rerank, started

MANY = [TEXTS[-1][start : start + 7 * start % 127] for start in range(60)]


@pytest.fixture(scope="module")
def embedder(tiny_encoder):
    with started(tiny_encoder(), "int8") as engine:
        yield engine


@pytest.fixture(scope="module")
def reranker(tiny_encoder):
    with started(tiny_encoder(task="rerank"), "int8") as engine:
        yield engine


@pytest.mark.parametrize("quantization", ["int8", "none"])
def test_a_vector_has_the_same_bits_in_any_batch(minilm, quantization):
    with started(minilm.name, quantization, threads=1) as engine:
        alone = np.concatenate([embed(engine, [text], truncate=True) for text in TEXTS])
    with started(minilm.name, quantization, threads=3, preset="offline") as engine:
        assert (embed(engine, TEXTS[::-1], truncate=True)[::-1] == alone).all()


@pytest.mark.parametrize("policy", ["deadline", "continuous", "waiting-ratio", "static"])
def test_every_policy_cuts_a_request_into_steps_of_whole_texts(embedder, tiny_encoder, policy):
    limits = {"max_num_batched_tokens": 100, "max_num_seqs": 8}
    with started(tiny_encoder(), "int8", policy=policy, **limits) as engine:
        submission = engine.texts.embedding(MANY, "many", time.monotonic(), background=True)
        completion = complete(engine, submission)
        steps = [work for work, _ in engine.history.samples(0)]
        assert engine.stats.output_tokens == 0
    assert (completion.vectors == embed(embedder, MANY)).all()
    assert completion.prompt_tokens == sum(len(text) + 2 for text in MANY)
    assert sum(work.rows for work in steps) == len(MANY) > len(steps)
    assert all(work.prompt_tokens <= 100 or work.rows == 1 for work in steps)
    assert max(work.prompt_tokens for work in steps) > 100


def test_short_pairs_among_long_ones_score_as_they_do_alone(reranker):
    documents = ["a", "bc", TEXTS[0], "", TEXTS[1], "d"]
    alone = np.concatenate([rerank(reranker, "q", [document]) for document in documents])
    assert (rerank(reranker, "q", documents) == alone).all()


def test_a_text_that_is_too_long_is_named_or_else_cut(embedder):
    fitting, longer = "x" * 126, "x" * 126 + "y"
    with pytest.raises(ContextExceeded, match=r"input\[11\] has 129 tokens, .* takes 128") as error:
        embed(embedder, [fitting, longer], first_index=10)
    assert (error.value.field, error.value.tokens, error.value.limit) == ("input", 129, 128)
    huge = fitting + "y" * 10**7
    with pytest.raises(ContextExceeded, match="tokens or more"):
        embed(embedder, [huge])
    assert (embed(embedder, [longer, huge], truncate=True) == embed(embedder, [fitting])).all()


def test_what_follows_a_flood_of_spaces_is_not_dropped_in_silence(minilm):
    with started(minilm.name, "int8") as engine, pytest.raises(ContextExceeded, match="characters"):
        embed(engine, [" " * 20_000 + "the point"])


def test_a_pair_that_is_too_long_is_named_or_else_cut(reranker):
    with pytest.raises(ContextExceeded, match=r"documents\[1\] with the query has 129 tokens"):
        rerank(reranker, "q" * 25, ["d" * 100, "d" * 101])
    with pytest.raises(ContextExceeded, match=r"^query has"):
        rerank(reranker, "q" * 200, ["d"])
    cut = rerank(reranker, "q", ["abc" + "d" * 500], max_document_tokens=3)
    assert cut == rerank(reranker, "q", ["abc"])


def test_the_models_own_ids_give_the_texts_vector(embedder):
    ids = embedder.model.tokenizer.encode("Hello")
    vectors = embed(embedder, ["Bye", ids, "Hello"])
    assert (vectors[1] == vectors[2]).all()
    assert (vectors[0] != vectors[1]).any()


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ([[15, 16]], {}, "check_embedding_ctx_length=False"),
        ([[0, 99_000, 2]], {}, "check_embedding_ctx_length=False"),
        ([[]], {}, r"input\[0\] lack the form \[0, \.\.\., 2\]"),
        (["a", None], {}, r"input\[1\] must be a string or a list"),
        ("text", {}, "input must be a list"),
        ([], {}, "1 to 2048 items"),
        (["a"] * 2049, {}, "1 to 2048 items"),
        (["a"], {"dimensions": 41}, "from 1 to 40"),
        (["a"], {"dimensions": True}, "from 1 to 40"),
        (["a"], {"prompt_name": "nope"}, "one of document, query"),
    ],
)
def test_bad_input_is_named(embedder, inputs, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        embed(embedder, inputs, **options)


def test_the_query_counts_for_each_document(reranker, monkeypatch):
    monkeypatch.setattr(texts, "MAX_TOKENS_IN_ALL", 300)
    with pytest.raises(InvalidRequest, match="300 tokens in all"):
        rerank(reranker, "q" * 100, ["d"] * 3)


def test_a_model_is_asked_only_for_what_it_does(embedder, reranker, tiny_model, tiny_encoder):
    with pytest.raises(InvalidRequest, match="to embed texts, and cannot rerank"):
        rerank(embedder, "q", ["d"])
    with pytest.raises(InvalidRequest, match="to rerank documents, and cannot embed"):
        embed(reranker, ["a"])
    with started(tiny_model()) as engine, pytest.raises(InvalidRequest, match="cannot embed"):
        embed(engine, ["a"])
    with LLM(tiny_encoder()) as llm:
        for ask in (
            lambda: llm.generate("a"),
            lambda: llm.chat([{"role": "user", "content": "a"}]),
            lambda: llm.decide("a", {"q": {"type": "noul", "instructions": "Is it?"}}),
            lambda: embedder.check(Submission("id", [5], SamplingParams(), 0)),
        ):
            with pytest.raises(InvalidRequest, match="cannot generate text"):
                ask()


def test_int4_leaves_an_encoder_in_int8_and_says_so(embedder, tiny_encoder):
    with started(tiny_encoder(), "int4") as engine:
        assert (embed(engine, ["a"]) == embed(embedder, ["a"])).all()
        said = " ".join(summary(engine))
    assert "int8 weights" in said
    assert "up to 128 tokens, as vectors of 40 values" in said
