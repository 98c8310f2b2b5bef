"""A model's full-precision predictions on a text, kept on disk, and how far others stray from them.

The file has the layout that `llama-perplexity --kl-divergence` reads. So llama.cpp is scored on
the same tokens, positions and reference as Paceline, and `Reference.score` uses its formula.
"""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

_MAGIC = b"_logits_"
_LEAST_LOGPROB = -16.0  # less likely tokens are left out of the sum
_LEVELS = 65535


@dataclass(frozen=True)
class Score:
    mean_kl: float  # nats
    same_likeliest: float  # the share of positions at which both would pick the same token


def scored_positions(tokens: int) -> range:
    """The second half, so that each has some context, less the last, which has no next token."""
    return range(tokens // 2, tokens - 1)


def _position_type(vocab_size: int) -> np.dtype:
    """A logprob is `least + step * level`. The levels are padded to an even number."""
    levels = vocab_size + vocab_size % 2
    return np.dtype([("step", "f4"), ("least", "f4"), ("levels", "u2", levels)])


def write(path: Path, tokens: list[int], logprobs: np.ndarray) -> None:
    """`logprobs` is [scored position][token]."""
    vocab_size = logprobs.shape[1]
    positions = np.zeros(len(logprobs), _position_type(vocab_size))
    least = logprobs.max(-1, keepdims=True) + _LEAST_LOGPROB
    step = -_LEAST_LOGPROB / _LEVELS
    positions["step"], positions["least"] = step, least[:, 0]
    positions["levels"][:, :vocab_size] = np.rint((logprobs - least).clip(0) / step)
    header = np.array([len(tokens), vocab_size, 1, *tokens], "i4")  # 1: the number of texts
    path.write_bytes(_MAGIC + header.tobytes() + positions.tobytes())


class Reference:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            file.seek(len(_MAGIC))
            count, self._vocab_size, _ = np.fromfile(file, "i4", 3).tolist()
            self.tokens: list[int] = np.fromfile(file, "i4", count).tolist()
            self._positions = np.fromfile(file, _position_type(self._vocab_size))

    def score(self, logprobs: np.ndarray) -> Score:
        """`logprobs` is [scored position][token]."""
        divergences, agreements = [], []
        for position, ours in zip(self._positions, logprobs, strict=True):
            exact = position["least"] + position["step"] * position["levels"][: self._vocab_size]
            terms = np.exp(exact) * (exact - ours)
            divergences.append(terms[exact > _LEAST_LOGPROB].sum(dtype=np.float64))
            agreements.append(exact.argmax() == ours.argmax())
        return Score(float(np.mean(divergences)), float(np.mean(agreements)))

    def score_llama_cpp(self, llama_perplexity: Path, gguf_file: Path, threads: int) -> Score:
        tokens = len(self.tokens)
        options = f"--ctx-size {tokens} --batch-size {tokens} --threads {threads} --no-warmup"
        command = [llama_perplexity, "--model", gguf_file, *options.split()]
        command += ["--kl-divergence", "--kl-divergence-base", self._path]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        output = done.stdout + done.stderr
        found = re.search(r"Mean +KLD: +(\S+).*Same top p: +(\S+)", output, re.DOTALL)
        if not found or "inconsistent vocabulary" in output:
            raise RuntimeError(f"llama-perplexity could not score {gguf_file}:\n{output[-2000:]}")
        return Score(float(found[1]), float(found[2]) / 100)
