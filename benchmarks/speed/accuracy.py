"""How far quantized weights stray from float32, in Paceline and in llama.cpp.

The figure is the mean KL divergence, in nats, of the next-token distribution from that of
transformers in float32, over the second half of a text's first tokens. The command fails if int8's
is more than 1.25 times that of llama.cpp's Q8_0.
"""

import argparse
import hashlib
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.speed import reference
from benchmarks.speed.peers import install, llama_cpp
from benchmarks.speed.reference import Reference, Score
from paceline.config import Quantization
from paceline.errors import PacelineError
from paceline.machine import granted_cpus
from paceline.models import Model, load_model
from paceline.records import BLOCK_TOKENS, Draw, Row, Step
from paceline.runners.cpu.runner import CpuRunner
from paceline.textfiles import read_text
from tests.models.rows import Sequences

GATE = 1.25  # int8's mean KL, as a multiple of Q8_0's
_LEAST_TOKENS = 256  # llama.cpp reports nothing on fewer than 100 positions
_STEP_ROWS = 16


def reference_logprobs(model: Model, tokens: list[int]) -> np.ndarray:
    """[position][token], from transformers."""
    # Its grouped product for experts takes only sizes that are multiples of 4.
    options = {"experts_implementation": "eager"} if model.description.expert_blocks else {}
    reference = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32, **options)
    with torch.no_grad():
        return reference(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def all_logprobs(runner: CpuRunner, tokens: list[int], vocab_size: int) -> np.ndarray:
    """[position][token], from a runner. Each position is a row, so that each has a readout."""
    everything = Draw(labels=tuple(range(vocab_size)))
    blocks = list(range(-(-len(tokens) // BLOCK_TOKENS)))
    rows = [Row(at, tokens, len(tokens), at, 1, blocks, everything) for at in range(len(tokens))]
    return _read_out(runner, rows, _STEP_ROWS)


def _read_out(runner: CpuRunner, rows: list[Row], at_once: int) -> np.ndarray:
    logprobs = []
    for first in range(0, len(rows), at_once):
        step = Step(rows[first : first + at_once])
        read = runner.run(step).logprobs
        logprobs += [np.array(read[row.sequence_id][0].labels, np.float32) for row in step.rows]
    return np.stack(logprobs)


def mean_kl(reference: np.ndarray, ours: np.ndarray) -> float:
    return float((np.exp(reference) * (reference - ours)).sum(-1, dtype=np.float64).mean())


def cached_reference(model: Model, text: Path, count: int, home: Path) -> Reference:
    tokens = model.tokenizer.encode(read_text(text))[:count]
    if len(tokens) < count:
        raise RuntimeError(f"{text} has only {len(tokens)} tokens, and --tokens is {count}")

    def compute(target: Path) -> None:
        logprobs = reference_logprobs(model, tokens)
        reference.write(target, tokens, logprobs[reference.scored_positions(count)])

    key = hashlib.sha256(f"{model.identity.job_digests['none']} {tokens}".encode()).hexdigest()
    path = home / "references" / f"{Path(model.name).name}-{key[:16]}.logits"
    return Reference(install.made_once(path, compute))


def score_paceline(
    model: Model, quantization: Quantization, references: Sequence[Reference]
) -> Iterator[Score]:
    sequences = Sequences(model, quantization, *(text.tokens for text in references))
    runner = sequences.runner(granted_cpus())
    everything = Draw(labels=tuple(range(model.description.vocab_size)))
    at_once = 1 if sequences.layout.state_blocks else _STEP_ROWS  # a state takes one row a step
    for index, text in enumerate(references):
        positions = reference.scored_positions(len(text.tokens))
        runner.run(Step([sequences.row(index, 0, positions.start)]))
        rows = [sequences.row(index, at, at + 1, everything) for at in positions]
        rows = [replace(row, sequence_id=row.start) for row in rows]
        yield text.score(_read_out(runner, rows, at_once))
    runner.close()


def above_gate(scores: Mapping[tuple[str, str], Score]) -> list[str]:
    """The texts on which int8 fails. `scores` is by engine and text."""
    return [
        text
        for (engine, text), score in scores.items()
        if engine == "llama.cpp Q8_0"
        and ("Paceline int8", text) in scores
        and scores["Paceline int8", text].mean_kl > GATE * score.mean_kl
    ]


def _measure(options: argparse.Namespace) -> Iterator[tuple[str, Iterable[Score]]]:
    model, peer = load_model(options.model), llama_cpp.LlamaCpp.from_options(options)
    references = [cached_reference(model, t, options.tokens, options.home) for t in options.texts]
    for kind in options.paceline:
        if kind in get_args(Quantization):
            yield f"Paceline {kind}", score_paceline(model, kind, references)
        else:
            from_file = load_model(peer.gguf_file(model, kind))
            yield f"Paceline {Path(kind).name}", score_paceline(from_file, "int8", references)
    for kind in options.llama_cpp:
        program, file = peer.program("llama-perplexity"), peer.gguf_file(model, kind)
        scores = [text.score_llama_cpp(program, file, granted_cpus()) for text in references]
        yield f"llama.cpp {Path(kind).name}", scores


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.accuracy", description=__doc__)
    add = parser.add_argument
    add("model", help="the id or folder of the full-precision checkpoint")
    add("texts", type=Path, nargs="+", metavar="TEXT_FILE")
    kinds = {"nargs": "*", "metavar": "WEIGHTS"}
    gguf = "GGUF types such as Q4_K_M, or .gguf files"
    add("--paceline", **kinds, default=["int8"], help=f"quantizations, {gguf} (default: int8)")
    add("--llama-cpp", **kinds, default=["Q8_0"], help=f"{gguf} (default: Q8_0)")
    add("--tokens", type=int, default=1024, help="of each text (default: 1024)")
    llama_cpp.add_options(parser)
    options = parser.parse_args()
    if options.tokens < _LEAST_TOKENS:
        parser.error(f"--tokens must be at least {_LEAST_TOKENS}")

    scores = {}
    for engine, its_scores in _measure(options):
        for text, score in zip(options.texts, its_scores, strict=True):
            scores[engine, str(text)] = score
            print(
                f"{engine} on {text.name}: mean KL {score.mean_kl:.5f}; "
                f"the same likeliest token at {score.same_likeliest:.1%} of the positions",
                flush=True,
            )
    if failed := above_gate(scores):
        raise RuntimeError(f"int8's mean KL is above {GATE} times Q8_0's on {', '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except (PacelineError, RuntimeError, subprocess.CalledProcessError) as error:
        sys.exit(f"accuracy: {error}")
