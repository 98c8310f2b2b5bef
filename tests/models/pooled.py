"""Vectors and scores from an engine, and the same from transformers."""

import time
import uuid
from contextlib import closing
from queue import SimpleQueue

import numpy as np

from paceline.engine.launch import launch
from paceline.settings import Settings

TEXTS = [
    "How many people live in Berlin?",
    "Berlin had 3,520,031 registered inhabitants, in an area of 891.82 square kilometres.",
    "",
    "  Où est la bibliothèque? 图书馆在哪里 🙂\n",
    "A title [SEP] and its abstract </s> with a <pad> in it",
    "The scheduler cuts a request into steps. " * 70,
]


def started(model, quantization="none", **settings):
    return closing(launch(model, Settings(quantization=quantization, **settings)))


def complete(engine, submission):
    reports = SimpleQueue()
    engine.submit(submission, reports.put)
    ((_, ending),) = reports.get()
    if isinstance(ending, Exception):
        raise ending
    return ending


def embed(engine, texts, **options):
    submission = engine.texts.embedding(texts, uuid.uuid4().hex, time.monotonic(), **options)
    return complete(engine, submission).vectors


def rerank(engine, query, texts, **options):
    submission = engine.texts.reranking(query, texts, uuid.uuid4().hex, time.monotonic(), **options)
    return np.array(complete(engine, submission).scores)


def reference_states(folder, texts, max_length=None):
    """Each text's final hidden states."""
    return [
        each.last_hidden_state[0].numpy() for each in _run("AutoModel", folder, texts, max_length)
    ]


def reference_logits(folder, query, texts, max_length):
    pairs = [(query, text) for text in texts]
    outputs = _run("AutoModelForSequenceClassification", folder, pairs, max_length)
    return np.array([each.logits.item() for each in outputs])


def _run(kind, folder, inputs, max_length):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)
    options = {
        "truncation": bool(max_length),
        "max_length": max_length,
        "return_token_type_ids": model.config.model_type == "bert",
    }
    with torch.inference_mode():
        return [model(**tokenizer([each], return_tensors="pt", **options)) for each in inputs]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def errors_of_a_mean(model, texts, max_length, normalize):
    """The largest error without quantization, and the least cosine in int8."""
    expected = np.stack([s.mean(0) for s in reference_states(model.folder, texts, max_length)])
    with started(model.name) as exact, started(model.name, "int8") as rounded:
        assert exact.max_model_len == max_length
        error = embed(exact, texts, truncate=True) - (unit(expected) if normalize else expected)
        cosines = (unit(embed(rounded, texts, truncate=True)) * unit(expected)).sum(1)
    return np.abs(error).max(), cosines.min()
