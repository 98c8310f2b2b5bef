"""Paceline on a GPU beside transformers, and vLLM if it is installed: `python -m benchmarks.gpu`.

It needs no network. The models have random weights in the shapes of real ones, and are written to a
temporary folder, which for 8B takes 16 GB. Each engine runs in process, in a process of its own, on
the same greedy requests.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.gpu.engines import ENGINES, load_reference, save_random_model
from paceline import LLM, PacelineError, SamplingParams
from paceline.models import ModelDescription, load_model
from paceline.runners import cache_bytes_per_token, choose_device
from paceline.settings import Settings

_LLAMA_3 = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
SHAPES = {
    "1b": _LLAMA_3  # Llama 3.2 1B
    | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}
    | {"tie_word_embeddings": True},
    "8b": _LLAMA_3  # Llama 3.1 8B
    | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14_336},
}

BANDWIDTH_TARGET = 0.7  # for one request, on 8B
SPEEDUP_TARGET = 2.0  # over the better of transformers' modes, with the most requests
# As a share of how much logprobs vary. Rounding gives a few hundredths, and a wrong model over 1.
MOST_ERROR = 0.2


@dataclass(frozen=True)
class Load:
    requests: tuple[int, ...] = (1, 32, 256)
    prompt_tokens: int = 128
    output_tokens: int = 128
    repeats: int = 3


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float  # output tokens, prefill included
    step_seconds: float  # for each request to get one more token


def random_prompts(count: int, length: int, vocab_size: int, chance: random.Random) -> list:
    return [chance.choices(range(vocab_size), k=length) for _ in range(count)]


def answer_for_checking(folder: Path, device: str, longest_prompt: int) -> list:
    """Prompts of several lengths run together: each with its answer, and the answer's logprobs."""
    chance, vocab_size = random.Random(0), load_model(folder).description.vocab_size
    lengths = (1, longest_prompt // 10, longest_prompt)
    prompts = [random_prompts(1, length, vocab_size, chance)[0] for length in lengths]
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    with LLM(folder, device=device) as llm:
        choices = [completion.choices[0] for completion in llm.generate(prompts, params)]
    return [
        (prompt, list(choice.tokens), [logprobs.chosen for logprobs in choice.logprobs])
        for prompt, choice in zip(prompts, choices, strict=True)
    ]


@torch.no_grad()
def error_of(answers: list, folder: Path, device: str) -> float:
    """How far the worst answer's logprobs are from transformers', in the unit of MOST_ERROR."""
    reference, errors = load_reference(folder, device), []
    for prompt, answer, ours in answers:
        tokens = torch.tensor([prompt + answer[:-1]], device=device)
        logits = reference(tokens, logits_to_keep=len(answer)).logits[0]
        logprobs = logits.float().log_softmax(-1).cpu()
        difference = logprobs[range(len(answer)), answer] - torch.tensor(ours)
        errors.append(difference.abs().mean() / logprobs.std())
    return torch.stack(errors).max().item()


def time_engine(name: str, folder: Path, device: str, load: Load) -> dict[int, Speed]:
    chance, vocab_size = random.Random(0), load_model(folder).description.vocab_size

    def median_seconds(requests: int, output_tokens: int) -> float:
        times = []
        for _ in range(1 + load.repeats):  # the first warms up
            prompts = random_prompts(requests, load.prompt_tokens, vocab_size, chance)
            began = time.perf_counter()
            lengths = generate(prompts, output_tokens)
            times.append(time.perf_counter() - began)
            if lengths != [output_tokens] * requests:
                raise RuntimeError(f"{name} did not give each request {output_tokens} tokens")
        return statistics.median(times[1:])

    speeds = {}
    with ENGINES[name](folder, device) as generate:
        for requests in load.requests:
            whole = median_seconds(requests, load.output_tokens)
            decoding = whole - median_seconds(requests, 1)
            speeds[requests] = Speed(
                requests * load.output_tokens / whole, decoding / (load.output_tokens - 1)
            )
    return speeds


def memory_bytes_per_second(device: str) -> float:
    """The better of reading and of copying, over far more than any cache holds."""
    source = torch.rand(2**29, device=device)
    target = torch.empty_like(source)
    rates = []
    for work, passes in [(source.sum, 1), (lambda: target.copy_(source), 2)] * 3:
        began = time.perf_counter()
        for _ in range(20):
            work()
        target[0].item()  # waits for the device
        rates.append(20 * passes * source.nbytes / (time.perf_counter() - began))
    return max(rates)


def step_bytes(model: ModelDescription, requests: int, load: Load) -> float:
    """What a decode step must read: the weights but for the embedding, and every context."""
    embedding = 0 if model.tied_output else model.vocab_size * model.hidden_size
    context = load.prompt_tokens + load.output_tokens / 2
    cached = requests * context * cache_bytes_per_token(model, "none", "cuda")
    return 2 * (model.parameters - embedding) + cached


def report(
    shape: str, model: ModelDescription, speeds: dict, bandwidth: float, load: Load
) -> list[str]:
    """Print the table, and return the targets that were missed."""

    def share(name: str, requests: int) -> float:
        return step_bytes(model, requests, load) / speeds[name][requests].step_seconds / bandwidth

    print("Output tokens/s, and in brackets the share of memory bandwidth while decoding:\n")
    print("| Requests |", " | ".join(speeds), "|\n" + "|---" * (1 + len(speeds)) + "|")
    for n in load.requests:
        cells = (f"{speeds[e][n].tokens_per_second:,.0f} ({share(e, n):.0%})" for e in speeds)
        print(f"| {n} |", " | ".join(cells), "|")
    most = load.requests[-1]
    theirs = max(speeds[e][most].tokens_per_second for e in speeds if e.startswith("transformers"))
    speedup = speeds["Paceline"][most].tokens_per_second / theirs
    print(f"\nAt {most} requests Paceline is {speedup:.2f}x the better transformers mode.\n")
    missed = (
        [f"{shape}: under {SPEEDUP_TARGET:g}x transformers"] if speedup < SPEEDUP_TARGET else []
    )
    if shape == "8b" and share("Paceline", 1) < BANDWIDTH_TARGET:
        missed.append(f"{shape}: one request is under {BANDWIDTH_TARGET:.0%} of memory bandwidth")
    return missed


def in_own_process(function, *arguments):
    """So that each engine finds the GPU's memory empty."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(shape: str, folder: Path, device: str, load: Load, bandwidth: float) -> list[str]:
    in_own_process(save_random_model, folder, SHAPES[shape], device)
    answers = in_own_process(answer_for_checking, folder, device, 30 * load.prompt_tokens)
    error = in_own_process(error_of, answers, folder, device)
    print(f"{shape}: logprobs differ from transformers' by {error:.3f} of their tasks_to_fill.")
    if not error <= MOST_ERROR:
        raise SystemExit(f"That is more than {MOST_ERROR}, so the answers are wrong.")
    names = [name for name in ENGINES if name != "vLLM" or find_spec("vllm")]
    speeds = {name: in_own_process(time_engine, name, folder, device, load) for name in names}
    return report(shape, load_model(folder).description, speeds, bandwidth, load)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1"}
    try:
        device = choose_device(Settings(device="cuda"))
    except PacelineError as error:
        raise SystemExit(str(error).removesuffix(", or give --device cpu")) from None
    bandwidth = in_own_process(memory_bytes_per_second, device)
    print(f"{torch.cuda.get_device_name()}: memory moves {bandwidth / 1e9:,.0f} GB/s.\n")
    missed = []
    for shape in arguments.shapes:
        with TemporaryDirectory() as folder:
            missed += compare(shape, Path(folder), device, Load(), bandwidth)
    if missed:
        raise SystemExit("Missed: " + "; ".join(missed))


if __name__ == "__main__":
    main()
