"""What replicas give and cost on one machine: throughput, time at the front, memory, cache hits.

python -m benchmarks.serving.replicas [--model MODEL] [--rounds 3]

Each round launches every setup in turn, since even an idle Ray takes some CPU from the others.
It needs the `[ray]` extra, and Linux for the memory.
"""

import argparse
import asyncio
import random
from collections import Counter, defaultdict
from statistics import median

import aiohttp
import psutil

from benchmarks.harness import client
from benchmarks.harness.prompts import Prompts
from benchmarks.harness.server import serve
from paceline.models import Model, load_model

_ALONE, _PAIR = "no Ray, 2 threads", "2 replicas of 1 thread"
_SETUPS = {  # the first is the base of the ratios
    "1 replica of 1 thread": ("--replicas", "1", "--threads", "1"),
    _PAIR: ("--replicas", "2", "--threads", "1"),
    "1 replica of 2 threads": ("--replicas", "1", "--threads", "2"),
    _ALONE: ("--threads", "2"),
}
_CLIENTS, _REQUESTS, _TOKENS = 16, 32, 64
_CONVERSATIONS, _TURNS, _MESSAGE_TOKENS, _ANSWER_TOKENS = 8, 5, 48, 16
_THINKING_SECONDS = 0.5


def _tokens_per_second(port: int, prompts: Prompts) -> float:
    bodies = [client.completion(prompts.fresh(_TOKENS), _TOKENS) for _ in range(_REQUESTS)]
    replies = _run(port, bodies, _CLIENTS)
    return sum(reply.output_tokens for reply in replies) / max(reply.end for reply in replies)


def _outside_ms(port: int, prompts: Prompts) -> float:
    """What a lone client waits beyond the time that the reply accounts for."""
    replies = _run(port, [client.completion(prompts.fresh(2), 1) for _ in range(20)], 1)
    return median(1000 * reply.ttft - reply.timing["total_ms"] for reply in replies)


def _run(port: int, bodies: list[dict], clients: int) -> list[client.Reply]:
    replies = client.run(port, [*map(client.Call, bodies)], clients)
    if errors := [reply.error for reply in replies if reply.error]:
        raise RuntimeError(f"{len(errors)} requests failed: {errors[0]}")
    return replies


def _memory_mib(pid: int) -> dict[str, float]:
    """PSS divides a shared page among its users, so it can be added up over processes."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    maps = [each for process in family for each in process.memory_maps()]
    return {
        "memory": sum(each.pss for each in maps) / 2**20,
        "weights": sum(each.pss for each in maps if "/weights/" in each.path) / 2**20,
    }


async def _hit_rate(port: int, model: Model, prompts: Prompts, by_load_alone: bool) -> float:
    """The share of prompt tokens found in a cache, in conversations with one system prompt."""
    chance, tokens, loads = random.Random(0), Counter(), Counter()

    def message(role: str) -> dict[str, str]:
        words = map(model.tokenizer.token_bytes, prompts.fresh(_MESSAGE_TOKENS))
        return {"role": role, "content": b"".join(words).decode()}

    async def talk(messages: list[dict[str, str]]) -> None:
        for _ in range(_TURNS):
            await asyncio.sleep(chance.expovariate(1 / _THINKING_SECONDS))
            messages.append(message("user"))
            body = {"messages": messages, "max_tokens": _ANSWER_TOKENS, "temperature": 0}
            way = min(chance.sample(ways, len(ways)), key=loads.__getitem__)
            loads[way] += 1
            async with session.post(f"{way}/v1/chat/completions", json=body) as response:
                reply = await response.json()
            loads[way] -= 1
            messages.append(reply["choices"][0]["message"])
            tokens["sent"] += reply["usage"]["prompt_tokens"]
            tokens["cached"] += reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as session:
        ways = [""]
        if by_load_alone:  # the client then chooses, as a balancer that reads no bodies would
            async with session.get("/health") as response:
                ways = [f"/replicas/{name}" for name in (await response.json())["replicas"]]
        system = message("system")
        await asyncio.gather(*(talk([system]) for _ in range(_CONVERSATIONS)))
    return tokens["cached"] / tokens["sent"]


def _spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    model = load_model(given.model)
    prompts = Prompts(model)
    figures = {name: defaultdict(list) for name in _SETUPS}
    hits = defaultdict(list)
    routings = {
        _PAIR: {"2 replicas, with affinity": False, "2 replicas, by load alone": True},
        _ALONE: {"1 process, which is the most possible": False},
    }
    for number in range(given.rounds):
        for name in [*_SETUPS][:: -1 if number % 2 else 1]:
            with serve(given.model, *_SETUPS[name]) as server:
                found = {"launch": server.launch_seconds}
                found["outside"] = _outside_ms(server.port, prompts)
                found |= _memory_mib(server.pid)  # before the KV cache has taken any
                found["rate"] = _tokens_per_second(server.port, prompts)
                for key, value in found.items():
                    figures[name][key].append(value)
                for routing, by_load in routings.get(name, {}).items():
                    hits[routing].append(
                        asyncio.run(_hit_rate(server.port, model, prompts, by_load))
                    )

    print(
        "| Setup | Output tokens/s | Ratio | Outside `timing` | Memory | Of it, weights | Launch |"
    )
    print("|---|---|---|---|---|---|---|")
    base = next(iter(figures.values()))["rate"]
    for name, found in figures.items():
        ratios = [rate / first for rate, first in zip(found["rate"], base, strict=True)]
        mid = {key: median(values) for key, values in found.items()}
        print(
            f"| {name} | {_spread(found['rate'], '.0f')} | {_spread(ratios, '.2f')} "
            f"| {mid['outside']:.1f} ms | {mid['memory']:.0f} MiB | {mid['weights']:.0f} MiB "
            f"| {mid['launch']:.1f} s |"
        )
    print("\n| Routing | Prompt tokens found in a cache |\n|---|---|")
    for routing, rates in hits.items():
        print(f"| {routing} | {_spread(rates, '.0%')} |")


if __name__ == "__main__":
    main()
