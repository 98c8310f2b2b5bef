"""What Python costs a GPU's decode step at 256 sequences: `python -m benchmarks.gpu.python_cost`.

It needs no GPU. The real engine, scheduler and runner serve a model of next to no size, on a device
that does nothing. So the driver's calls, the sampling launches and HTTP are left out.
"""

import contextlib
import random
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from benchmarks.gpu.engines import save_random_model
from paceline import LLM, SamplingParams
from paceline.engine import sizing
from paceline.runners.gpu import decoder, readouts, runner
from paceline.runners.gpu.device import Device

SEQUENCES = 256
SHAPE = {  # Llama 3's heads, which decide how attention is planned
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 2,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "vocab_size": 256,
}
DRAWS = {
    "greedy": {"temperature": 0},
    "top_k, top_p and a penalty": {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1},
}


class IdleDevice(Device):
    """Times full decode steps in two parts: up to the graph's replay, and on to the wait."""

    def __init__(self) -> None:
        self.place, self.name, self.processors = torch.device("cpu"), "nothing", 132
        self.steps: list[tuple[float, float]] = []
        self._waited_at = self._replayed_at = 0.0
        self._downloaded = 0

    def selected(self):
        return contextlib.nullcontext()

    def staging(self, size_bytes):
        return torch.empty(size_bytes, dtype=torch.uint8)

    def download(self, tensor):
        self._downloaded = len(tensor)
        return super().download(tensor)

    def wait(self):
        now = time.perf_counter()
        if self._replayed_at > self._waited_at and self._downloaded == SEQUENCES:
            self.steps.append((self._replayed_at - self._waited_at, now - self._replayed_at))
        self._waited_at = now

    def capture(self, works):
        return [(self._replay, work()) for work in works]

    def _replay(self):
        self._replayed_at = time.perf_counter()

    def free_bytes(self):
        return 2**40

    def release(self):
        pass


def measure(folder: Path, prompt_tokens: int, draw: dict) -> list[float]:
    """The median seconds of the two parts."""
    device, chance = IdleDevice(), random.Random(0)
    prompts = [chance.choices(range(256), k=prompt_tokens) for _ in range(SEQUENCES)]
    with (
        patch.object(sizing, "choose_device", lambda *_: "cuda"),
        patch.object(runner, "Device", lambda: device),
        patch.object(decoder.Decoder, "forward", _no_layers),
        patch.object(readouts, "linear", lambda hidden, _: hidden.new_zeros(len(hidden), 256)),
        patch.object(readouts, "sample", lambda logits, records: records.new_zeros(len(logits))),
        LLM(folder, preset="offline", max_model_len=4096) as llm,
    ):
        llm.generate(prompts, SamplingParams(max_tokens=400, ignore_eos=True, **draw))
    return [statistics.median(part) for part in zip(*device.steps, strict=True)]


def _no_layers(self, inputs, cache):
    return cache.new_zeros(len(inputs.tokens), SHAPE["hidden_size"])


def main() -> None:
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        save_random_model(Path(folder), SHAPE, "cpu")
        print("| Prompt tokens | Sampling | While the GPU would idle | While it would work |")
        print("|---|---|---|---|")
        for prompt_tokens in (128, 2048):
            for name, draw in DRAWS.items():
                parts = measure(Path(folder), prompt_tokens, draw)
                cells = " | ".join(f"{1000 * seconds:.2f} ms" for seconds in parts)
                print(f"| {prompt_tokens:,} | {name} | {cells} |")


if __name__ == "__main__":
    main()
