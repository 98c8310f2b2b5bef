"""How far int8 strays from float32: `python -m benchmarks.speed.accuracy TEXT_FILE [MODEL...]`.

The figure is the mean KL divergence, in nats, of Paceline's next-token distribution from that of
transformers in float32, over a text's first tokens.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from paceline.machine import granted_cpus
from paceline.models import Model, load_model
from paceline.records import BLOCK_TOKENS, Draw, Row, Step
from paceline.runners.cpu.runner import CpuRunner

GATE = 0.005
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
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
    logprobs = np.empty((len(tokens), vocab_size), np.float32)
    rows = [Row(at, tokens, len(tokens), at, 1, blocks, everything) for at in range(len(tokens))]
    for first in range(0, len(rows), _STEP_ROWS):
        for position, [read] in runner.run(Step(rows[first : first + _STEP_ROWS])).logprobs.items():
            logprobs[position] = read.labels
    return logprobs


def mean_kl(reference: np.ndarray, ours: np.ndarray) -> float:
    return float((np.exp(reference) * (reference - ours)).sum(-1, dtype=np.float64).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tokens", type=int, default=1024)
    arguments = parser.parse_args()
    worst = 0.0
    for name in arguments.models:
        model = load_model(name)
        tokens = model.tokenizer.encode(arguments.text.read_text())[: arguments.tokens]
        reference = reference_logprobs(model, tokens)
        runner = CpuRunner(model, "int8", len(tokens), granted_cpus())
        ours = all_logprobs(runner, tokens, model.description.vocab_size)
        divergence = mean_kl(reference, ours)
        agreement = (reference.argmax(-1) == ours.argmax(-1)).mean()
        print(
            f"{name}: mean KL {divergence:.4f} over {len(tokens)} tokens; "
            f"the same likeliest token at {agreement:.1%} of them"
        )
        worst = max(worst, divergence)
    if worst > GATE:
        raise SystemExit(f"above the gate of {GATE}")


if __name__ == "__main__":
    main()
