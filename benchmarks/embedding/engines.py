"""Each engine as a function from texts to vectors, and the settings among which it may choose."""

import base64
import http.client
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download

from benchmarks.harness import server
from benchmarks.speed.peers import install
from benchmarks.speed.peers.llama_cpp import LlamaCpp
from paceline.machine import granted_cpus
from paceline.models import Model

Embed = Callable[[Sequence[str]], np.ndarray]

_LLAMA_OPTIONS = (
    "--embeddings --host 127.0.0.1 --port {{port}} --offline --no-ui --cache-ram 0 "
    "--threads {threads} --parallel {slots} --ctx-size {context} --flash-attn {flash_attention} "
    "--batch-size {batch_tokens} --ubatch-size {batch_tokens}"
)


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[..., AbstractContextManager[Embed]]  # takes one of the settings, by keyword
    settings: Sequence[Mapping[str, Any]]


def paceline(model: Model) -> Contender:
    """Through its server, and with nothing tuned."""
    command = [*server.SERVE, model.name, "--port", "{port}"]
    return Contender("Paceline int8", partial(_served, command), [{}])


def llama_cpp(model: Model, programs: LlamaCpp) -> Contender:
    def start(weights: str, flash_attention: str, slots: int) -> AbstractContextManager[Embed]:
        tokens = slots * model.description.context_tokens
        options = _LLAMA_OPTIONS.format(
            threads=granted_cpus(),
            slots=slots,
            context=2 * tokens,  # a text must be shorter than its slot
            flash_attention=flash_attention,
            batch_tokens=tokens,
        )
        file = programs.gguf_file(model, weights)
        return _served([str(programs.program("llama-server")), "-m", str(file), *options.split()])

    choices = [("Q8_0", "on", 1), ("Q8_0", "off", 1), ("Q8_0", "on", 4), ("F16", "on", 1)]
    names = ("weights", "flash_attention", "slots")
    return Contender("llama.cpp", start, [dict(zip(names, each, strict=True)) for each in choices])


def sentence_transformers(model: Model, home: Path) -> Contender:
    """It sorts texts by length itself."""
    _make_importable(home, "scikit-learn")
    _make_importable(home, "sentence-transformers", "--no-deps")  # PyTorch is that of the tests
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(granted_cpus())
    loaded = SentenceTransformer(str(model.folder), device="cpu", local_files_only=True)

    @contextmanager
    def start(batch_size: int) -> Iterator[Embed]:
        yield lambda texts: loaded.encode(list(texts), batch_size=batch_size)

    name = f"sentence-transformers {version('sentence-transformers')}"
    return Contender(name, start, [{"batch_size": size} for size in (4, 8, 32)])


def onnx_runtime(model: Model, repository: str, home: Path) -> Contender:
    """Texts are sorted by length. Threads share each batch, or each takes its own batches."""
    _make_importable(home, "onnxruntime")
    import onnxruntime

    if model.description.pooling.mode != "mean" or model.description.pooling.dense:
        raise RuntimeError(
            "ONNX Runtime is timed only on models that take the mean of their tokens"
        )
    file = hf_hub_download(repository, "onnx/model_quantized.onnx")
    tokenizer = tokenizers.Tokenizer.from_file(str(model.folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed_batch(session: Any, texts: list[list[int]]) -> np.ndarray:
        ids, mask = np.zeros((2, len(texts), max(map(len, texts))), np.int64)
        for row, tokens in enumerate(texts):
            ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        inputs = {each.name: given[each.name] for each in session.get_inputs()}
        states = session.run(None, inputs)[0]
        return (mask[:, None, :].astype(np.float32) @ states)[:, 0] / mask.sum(1, keepdims=True)

    @contextmanager
    def start(batch_size: int, workers: int) -> Iterator[Embed]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = granted_cpus() // workers
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

        def embed(texts: Sequence[str]) -> np.ndarray:
            ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(list(texts))]
            order = np.argsort([-len(tokens) for tokens in ids])
            firsts = range(0, len(ids), batch_size)
            batches = [[ids[at] for at in order[first : first + batch_size]] for first in firsts]
            vectors = np.concatenate(list(pool.map(partial(embed_batch, session), batches)))
            return vectors[np.argsort(order)]

        with ThreadPoolExecutor(workers) as pool:
            yield embed

    settings = [
        {"batch_size": size, "workers": workers}
        for size in (1, 4, 16)
        for workers in sorted({1, granted_cpus()})
    ]
    return Contender(f"ONNX Runtime {onnxruntime.__version__} int8", start, settings)


@contextmanager
def _served(command: Sequence[str]) -> Iterator[Embed]:
    with server.launch(command, answers=_answers) as launched:
        yield partial(_post, launched.port)


def _post(port: int, texts: Sequence[str]) -> np.ndarray:
    body = json.dumps({"model": "benchmark", "input": list(texts), "encoding_format": "base64"})
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        reply = response.read()
    if response.status != 200:
        kind = ConnectionError if response.status == 503 else RuntimeError  # 503: still loading
        raise kind(f"HTTP {response.status}: {reply.decode()}")
    rows = sorted(json.loads(reply)["data"], key=lambda row: row["index"])
    return np.stack([np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in rows])


def _answers(port: int) -> bool:
    try:
        _post(port, ["Hello"])
    except ConnectionError:
        return False
    return True


def _make_importable(home: Path, package: str, *options: str) -> None:
    """It comes last on the path, so that it replaces nothing in this environment."""
    os.environ |= install.NO_TELEMETRY
    sys.path.append(str(install.package(home, package, *options)))
