"""Embeddings and reranking over HTTP, in Python and in jobs, on the real small models."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest
from typer.testing import CliRunner

from paceline import LLM, InvalidRequest
from paceline.cli.main import app
from paceline.server.http import memory
from tests.conftest import MINILM, MS_MARCO
from tests.job_files import jsonl
from tests.serving import wait_until

ROOT = Path(__file__).parents[2]
QUERY = "How many people live in Berlin?"
TEXTS = ["Cats sleep a lot.", "Berlin has about 3.5 million inhabitants.", "Berlin has museums."]
LONG = "word " * 600


@pytest.fixture(scope="module")
def embedder():
    with LLM(MINILM, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def reranker():
    with LLM(MS_MARCO, threads=1) as llm:
        yield llm


def embed(server, texts, **options):
    reply = server.openai.embeddings.create(model=MINILM, input=texts, **options)
    assert [each.index for each in reply.data] == [*range(len(reply.data))]
    return np.array([each.embedding for each in reply.data], np.float32)


def rerank(server, path="/v1/rerank", **options):
    return server.http.post(path, json={"query": QUERY, "documents": TEXTS, **options}).json()


def test_every_way_to_ask_gives_the_same_bits(application, embedder, minilm):
    vectors = embedder.embed(TEXTS)
    assert vectors.shape == (3, 384) and vectors.dtype == np.float32
    assert np.argmax(vectors @ embedder.embed(QUERY)) == 1
    ids = [minilm.tokenizer.encode(text) for text in TEXTS]
    for given in (TEXTS, ids):
        assert (embed(application, given) == vectors).all()  # the client asks for base64
        assert (embed(application, given, encoding_format="float") == vectors).all()
        assert (embed(application, given[1]) == vectors[1:2]).all()
        assert (embedder.embed(given[1]) == vectors[1]).all()
    assert (embedder.embed(TEXTS * 30) == np.tile(vectors, (30, 1))).all()
    for listlike in (np.array(TEXTS), iter(TEXTS), map(np.array, ids)):
        assert (embedder.embed(listlike) == vectors).all()
    assert (embedder.embed("a\ud800") == embedder.embed("a\ufffd")).all()
    assert embedder.embed([]).shape == (0, 384)

    reply = application.http.post("/embeddings", json={"input": TEXTS})
    assert reply.json()["usage"]["prompt_tokens"] == sum(map(len, ids))
    assert reply.json()["timing"]["prefill_ms"] > 0 and "server-timing" in reply.headers
    assert reply.json()["model"] == MINILM


def test_dimensions_are_the_first_ones_normalised_again(application, embedder):
    start = embedder.embed(TEXTS)[:, :32]
    expected = start / np.linalg.norm(start, axis=1, keepdims=True)
    np.testing.assert_allclose(embed(application, TEXTS, dimensions=32), expected, atol=1e-6)
    np.testing.assert_allclose(embedder.embed(TEXTS, dimensions=32), expected, atol=1e-6)


def test_a_long_text_is_named_unless_it_may_be_cut(application, embedder, reranker):
    with pytest.raises(openai.BadRequestError, match=r"input\[1\].*256") as refusal:
        embed(application, ["short", LONG])
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(InvalidRequest, match=r"texts\[40\]"):
        embedder.embed(["short"] * 40 + [LONG])
    cut = embed(application, LONG, extra_body={"truncate": True})
    assert (cut == embedder.embed("word " * 254)).all()

    assert "documents[0]" in rerank(application, documents=[LONG])["error"]["message"]
    assert rerank(application, documents=[LONG], truncate=True)["usage"]["total_tokens"] == 512
    assert rerank(application, documents=[LONG], max_tokens_per_doc=9)["usage"]["total_tokens"] < 30
    assert len(reranker.rerank(QUERY, [LONG], truncate=True)) == 1


@pytest.mark.parametrize("ids", [[15339, 1917], [101, 91023, 102]], ids=["in range", "past it"])
def test_another_tokenizers_ids_are_refused_with_the_setting(application, ids):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embed(application, [ids])


def test_a_request_chooses_the_models_prompt(serve, tiny_encoder, tmp_path):
    folder = shutil.copytree(tiny_encoder(), tmp_path / "model")
    prompts = {"prompts": {"query": "q: ", "document": "d: "}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    server = serve(folder, threads=1)
    query, document = embed(server, ["q: a", "d: a"])
    assert (query != document).any()
    for choice, expected in (
        ({"prompt_name": "query"}, query),
        ({"input_type": "search_query"}, query),
        ({"input_type": "passage"}, document),
    ):
        assert (embed(server, "a", extra_body=choice) == expected).all()
    as_ollama = server.http.post("/api/embed", json={"input": "a", "prompt_name": "query"})
    assert as_ollama.json()["embeddings"] == [query.tolist()]
    with pytest.raises(openai.BadRequestError, match="must be one of document, query"):
        embed(server, "a", extra_body={"prompt_name": "other"})


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_a_ranking_has_the_best_first_with_scores_from_0_to_1(application, reranker, path):
    expected = reranker.rerank(QUERY, TEXTS)
    best, second, worst = (each["relevance_score"] for each in expected)
    assert [each["index"] for each in expected] == [1, 2, 0]
    assert 1 > best > 0.9 > second > worst > 0
    assert rerank(application, path, return_documents=False)["results"] == expected
    as_objects = [{"text": text, "id": 7} for text in TEXTS]
    top = rerank(application, path, documents=as_objects, top_n=1)["results"]
    assert top == [expected[0] | {"document": {"text": TEXTS[1]}}]
    many = reranker.rerank(QUERY, TEXTS[:1] * 40 + TEXTS[1:], top_n=1)
    assert many == [{"index": 40, "relevance_score": best}]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("embeddings", {}, "input"),
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": {"text": "a"}}, "input"),
        ("embeddings", {"input": ["a", None]}, "input"),
        ("embeddings", {"input": ["a"] * 2049}, "input"),
        ("embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ("embeddings", {"input": "a", "model": MS_MARCO}, "model"),
        ("rerank", {"query": "a", "documents": "b"}, "documents"),
        ("rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents"),
        ("rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "rank_fields"),
        ("rerank", {"query": "a", "documents": ["b"], "top_n": 0}, "top_n"),
        ("rerank", {"query": "a", "documents": ["b"], "model": MINILM}, "model"),
    ],
)
def test_a_mistake_is_named(application, path, body, param):
    reply = application.http.post(f"/v1/{path}", json=body)
    assert reply.status_code == 400 and reply.json()["error"]["param"].startswith(param)


def test_vectors_count_against_the_bound_on_memory(serve, tiny_encoder, monkeypatch):
    server, body = serve(tiny_encoder(hidden_size=256), threads=1), {"input": ["a"] * 100}
    monkeypatch.setattr(memory, "MAX_RESERVED_BYTES", 2**19)
    assert server.http.post("/v1/embeddings", json=body).status_code == 429
    assert server.http.post("/v1/embeddings", json=body | {"dimensions": 8}).status_code == 200


def test_a_job_embeds_and_resumes(embedder, tmp_path):
    rows = [{"input": TEXTS}, {"input": LONG}, {"url": "/v1/embeddings", "body": {"input": QUERY}}]
    rows.append({"url": "/v1/responses", "body": {"input": QUERY}})
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(jsonl(rows))
    command = ["batch", str(source), "-o", str(output), "--model", MINILM, "--threads", "1"]
    assert "2 answered, 2 failed" in CliRunner().invoke(app, command).output
    first = output.read_text().splitlines(keepends=True)[0]
    output.write_text(first)
    assert "(1 from an earlier run)" in CliRunner().invoke(app, command).output

    assert output.read_text().startswith(first)
    replies = [json.loads(line)["response"] for line in output.read_text().splitlines()]
    assert [reply["status_code"] for reply in replies] == [200, 400, 200, 400]
    vectors = [each["embedding"] for reply in replies[::2] for each in reply["body"]["data"]]
    assert vectors == embedder.embed([*TEXTS, QUERY]).tolist()


@pytest.mark.parametrize(
    ("endpoint", "body", "key"),
    [
        ("/v1/embeddings", {"input": TEXTS}, "data"),
        ("/v1/rerank", {"query": QUERY, "documents": TEXTS}, "results"),
    ],
)
def test_a_batch_gives_what_the_route_does(application, endpoint, body, key):
    client, direct = application.openai, application.http.post(endpoint, json=body).json()
    file = client.files.create(file=jsonl([body]).encode(), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h")
    wait_until(lambda: client.batches.retrieve(batch.id).status in ("completed", "failed"))
    batch = client.batches.retrieve(batch.id)
    assert client.files.content(batch.output_file_id).json()["response"]["body"][key] == direct[key]
    assert batch.usage.input_tokens == direct["usage"]["prompt_tokens"]


def test_the_example_answers_from_the_manual(application):
    question = "What does Ctrl-C do during a reply in the terminal chat?"
    pages = [ROOT / "docs" / name for name in ("commands.md", "embeddings.md", "thinking.md")]
    command = [sys.executable, ROOT / "examples/ask_the_docs.py", question, *pages]
    shown = subprocess.check_output([*command, "--url", application.url], text=True)
    answer, sources = shown.split("\nSources:\n")
    assert "stop" in answer.lower()
    assert "commands.md" in sources.splitlines()[0] and "Ctrl-C" in sources.splitlines()[0]
