"""Chat beside an endless background job, live, under each policy; then a very long prompt.

    python -m benchmarks.scheduling.mixed 135M 360M

Run it on an otherwise idle machine.
"""

import argparse
import http.client
import itertools
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import numpy as np

from benchmarks.harness import client
from benchmarks.harness.client import Call, Reply, completion
from benchmarks.harness.prompts import Prompts
from benchmarks.harness.server import serve
from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS
from paceline.models import load_model

CHAT_TOKENS, JOB_TOKENS = (96, 48), (300, 8)
CHAT_SHARE = 0.25  # of the rate that chat alone can reach
JOB_CLIENTS = 16
ALONE_SECONDS = 5
LONG_PROMPT_TOKENS = 1800

# The machine's speed drifts, so the job alone and the mixture take turns.
ROUNDS = {"deadline": 3, "continuous": 1, "waiting-ratio": 1, "static": 1}


@dataclass
class Rate:
    """Tokens computed, by the server's own count, over some spells of time."""

    tokens: float = 0
    seconds: float = 0

    @contextmanager
    def measure(self, port: int) -> Iterator[None]:
        tokens, began = _at_next_step(port)
        yield
        tokens_after, ended = _at_next_step(port)
        self.tokens += tokens_after - tokens
        self.seconds += ended - began

    @property
    def per_second(self) -> float:
        return self.tokens / self.seconds


@dataclass
class Mixture:
    chat: list[Reply] = field(default_factory=list)
    mixed: Rate = field(default_factory=Rate)
    alone: Rate = field(default_factory=Rate)


def _at_next_step(port: int) -> tuple[float, float]:
    """The count of tokens computed, and the time, as a step ends. Some steps take seconds."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:

        def count() -> float:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
            return float(re.search(r"^paceline_step_tokens_sum (\S+)", text, re.M)[1])

        before = count()
        while (tokens := count()) == before:
            time.sleep(0.04)
        return tokens, time.perf_counter()


def _run(port: int, calls: list[Call], clients: int | None = None) -> list[Reply]:
    replies = client.run(port, calls, clients)
    if errors := [reply.error for reply in replies if reply.error]:
        raise RuntimeError(f"{len(errors)} requests failed; the first: {errors[0]}")
    return replies


def _call(prompts: Prompts, tokens: tuple[int, int], at: float = 0.0, **more: str) -> Call:
    return Call(completion(prompts.fresh(tokens[0]), tokens[1], **more), at)


@contextmanager
def _endless(port: int, clients: int, next_call: Callable[[], Call]) -> Iterator[None]:
    stop = threading.Event()

    def work() -> None:
        while not stop.is_set():
            _run(port, [next_call()])

    with ThreadPoolExecutor(clients) as pool:
        workers = [pool.submit(work) for _ in range(clients)]
        try:
            yield
        finally:
            stop.set()
    for worker in workers:
        worker.result()


def chat_capacity(port: int, prompts: Prompts) -> float:
    replies = _run(port, [_call(prompts, CHAT_TOKENS) for _ in range(24)], clients=12)
    return len(replies) / max(reply.end for reply in replies)


def mix(port: int, prompts: Prompts, rate: float, rounds: int, requests: int) -> Mixture:
    """Every policy gets the same arrivals, as far as it has rounds."""
    result, chance = Mixture(), random.Random(0)

    def job_alone() -> None:
        with result.alone.measure(port):
            time.sleep(ALONE_SECONDS)

    with _endless(port, JOB_CLIENTS, lambda: _call(prompts, JOB_TOKENS, service_tier="flex")):
        time.sleep(2)
        job_alone()
        for _ in range(rounds):
            # Given how many there are, Poisson arrivals are spread uniformly.
            times = sorted(chance.uniform(0, requests / rate) for _ in range(requests))
            calls = [_call(prompts, CHAT_TOKENS, at) for at in times]
            with result.mixed.measure(port):
                result.chat += _run(port, calls)
            job_alone()
    return result


def long_prompt(port: int, prompts: Prompts) -> tuple[float, float, float]:
    """The streams' largest gap beside a long prompt, its TTFT, and a short one's behind it."""
    for stream_tokens in (100 * 2**doubling for doubling in itertools.count()):
        calls = [_call(prompts, (32, stream_tokens)) for _ in range(2)]
        calls += [_call(prompts, (LONG_PROMPT_TOKENS, 1), 0.4), _call(prompts, (10, 1), 0.6)]
        *streams, long, short = _run(port, calls)
        if min(stream.end for stream in streams) >= long.end:  # else they missed part of it
            return max(gap for stream in streams for gap in stream.gaps), long.ttft, short.ttft
    raise AssertionError


def _row(policy: str, result: Mixture) -> str:
    ttfts = np.array([reply.ttft for reply in result.chat])
    gaps = 1000 * np.array([gap for reply in result.chat for gap in reply.gaps])
    mixed, alone = result.mixed.per_second, result.alone.per_second
    return (
        f"| {policy} | {len(ttfts)} | {np.mean(ttfts <= DEFAULT_TTFT_SECONDS):.0%} "
        f"| {np.median(ttfts):.2f} s | {np.percentile(gaps, 99):,.0f} ms "
        f"| {mixed:,.0f} | {alone:,.0f} | {mixed / alone:.0%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("sizes", nargs="+", choices=("135M", "360M", "1.7B"))
    parser.add_argument("--policies", nargs="+", choices=list(ROUNDS), default=list(ROUNDS))
    parser.add_argument("--requests", type=int, default=25, help="chat requests in a round")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        prompts, rate, long_rows = Prompts(load_model(model)), None, []
        for policy in arguments.policies:
            with serve(model, "--policy", policy, "--no-speculation") as server:
                if rate is None:
                    rate = CHAT_SHARE * chat_capacity(server.port, prompts)
                    print(f"\n{size}: chat at {rate:.2f} requests/s beside the job\n")
                    print("| Policy | Chats | TTFT within 1 s | TTFT p50 | Gap p99 ", end="")
                    print("| Tokens/s | Job alone | Share |\n" + "|---" * 8 + "|", flush=True)
                result = mix(server.port, prompts, rate, ROUNDS[policy], arguments.requests)
                print(_row(policy, result), flush=True)
                if policy != "static":  # it lets no prompt in beside streams
                    gap, long, short = long_prompt(server.port, prompts)
                    long_rows.append(
                        f"| {policy} | {1000 * gap:,.0f} ms | {long:.2f} s | {short:.2f} s |"
                    )
        print(
            f"\n{size}: {LONG_PROMPT_TOKENS:,} tokens beside two streams, then 10 tokens ", end=""
        )
        print(f"(--gap is {1000 * DEFAULT_GAP_SECONDS:.0f} ms)\n")
        print("| Policy | Largest gap | Long TTFT | Short TTFT |", "|---" * 4 + "|", sep="\n")
        print(*long_rows, sep="\n")


if __name__ == "__main__":
    main()
