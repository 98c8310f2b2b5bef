"""Embeds passages with Paceline, sentence-transformers, ONNX Runtime and llama.cpp, in turns.

Each peer first tries its settings, and keeps the fastest. The first run installs the peers. Run it
on an otherwise idle machine. It fails if Paceline is less than 1.5 times as fast as any of them.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.embedding import engines
from benchmarks.embedding.engines import Contender, Embed
from benchmarks.speed.peers import llama_cpp
from paceline.errors import PacelineError
from paceline.machine import granted_cpus
from paceline.models import Model, load_model

TARGET = 1.5
_TURN_PASSAGES = 250
_TRIAL_PASSAGES = 64
_WARM_UP_PASSAGES = 8
_SETTLE_SECONDS = 0.3  # an engine's threads spin for a moment after their work ends
_LEAST_COSINE = 0.9  # an engine that is further from float32 has done some other work


def read_passages(path: Path, model: Model) -> list[str]:
    """Each is cut to what the model takes, since the engines differ in how they would do that."""
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    most = model.description.context_tokens
    passages = [json.loads(line)["passage"] for line in lines if line.strip()]
    for index, text in enumerate(passages):
        while len(spans := list(model.tokenizer.spans(text))) > most:
            text = passages[index] = text[: spans[most - 2][2]]
    return passages


def timed(embed: Embed, texts: Sequence[str]) -> tuple[float, np.ndarray]:
    time.sleep(_SETTLE_SECONDS)
    began = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - began, vectors


def fastest_settings(contender: Contender, passages: Sequence[str]) -> Mapping[str, Any]:
    def seconds(settings: Mapping[str, Any]) -> float:
        with contender.start(**settings) as embed:
            embed(passages[-_WARM_UP_PASSAGES:])
            took, _ = timed(embed, passages[:_TRIAL_PASSAGES])
        print(f"  trial   {contender.name:30}{took:6.2f} s  {_text(settings)}", file=sys.stderr)
        return took

    return min(contender.settings, key=seconds) if contender.settings[1:] else contender.settings[0]


def interleave(
    lineup: Mapping[str, Embed], passages: Sequence[str]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each engine's seconds in each turn, and its vectors, of length 1."""
    seconds, vectors = defaultdict(list), defaultdict(list)
    for embed in lineup.values():
        embed(passages[-_WARM_UP_PASSAGES:])
    for turn, first in enumerate(range(0, len(passages), _TURN_PASSAGES)):
        for name in np.roll([*lineup], -turn):  # nobody always goes first
            took, made = timed(lineup[name], passages[first : first + _TURN_PASSAGES])
            seconds[name].append(took)
            vectors[name].append(made / np.linalg.norm(made, axis=1, keepdims=True))
            print(f"  turn {turn + 1:<3}{name:30}{took:6.2f} s", file=sys.stderr)
    return (
        {name: np.array(each) for name, each in seconds.items()},
        {name: np.concatenate(each) for name, each in vectors.items()},
    )


def measure(options: argparse.Namespace) -> bool:
    model = load_model(options.model)
    model.require("embed")
    passages = read_passages(options.passages, model)[: options.count]
    ours, exact, *_ = contenders = [
        engines.paceline(model),
        engines.sentence_transformers(model, options.home),
        engines.onnx_runtime(model, options.onnx_model, options.home),
        engines.llama_cpp(model, llama_cpp.LlamaCpp.from_options(options)),
    ]
    settings = {each.name: fastest_settings(each, passages) for each in contenders}
    with ExitStack() as stack:
        lineup = {c.name: stack.enter_context(c.start(**settings[c.name])) for c in contenders}
        seconds, vectors = interleave(lineup, passages)

    tokens = sum(len(model.tokenizer.encode(text)) for text in passages)
    print(
        f"{model.name}: {len(passages):,} passages, {tokens:,} tokens, {granted_cpus()} threads\n"
    )
    print("| Engine | Passages/s | Paceline's lead (range of turns) | Least cosine | Settings |")
    print("|---|---|---|---|---|")
    passed = True
    for name, took in seconds.items():
        lead, leads = took.sum() / seconds[ours.name].sum(), took / seconds[ours.name]
        cosine = (vectors[name] * vectors[exact.name]).sum(axis=1).min()
        ratio = "" if name == ours.name else f"{lead:.2f}x ({leads.min():.2f} to {leads.max():.2f})"
        speed = len(passages) / took.sum()
        print(f"| {name} | {speed:.1f} | {ratio} | {cosine:.4f} | {_text(settings[name])} |")
        passed &= cosine >= _LEAST_COSINE and (name == ours.name or lead >= TARGET)
    return passed


def _text(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items()) or "defaults"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedding", description=__doc__)
    add = parser.add_argument
    add("passages", type=Path, help='JSON lines that each have a "passage", as BoolQ\'s do')
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--onnx-model", default="Xenova/all-MiniLM-L6-v2", help="the same model's ONNX files")
    add("--count", type=int, default=1000, help="how many of the passages (default: 1000)")
    llama_cpp.add_options(parser)
    try:
        sys.exit(0 if measure(parser.parse_args()) else 1)
    except (PacelineError, RuntimeError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
