"""Paceline and its peers behind one interface: a process that takes prompts and gives replies."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import client, server
from benchmarks.harness.client import Reply
from benchmarks.speed import step_time
from benchmarks.speed.peers.install import CHECKOUT, NO_TELEMETRY, Peer
from benchmarks.speed.workloads import Workload
from paceline.models import Model

PACELINE = "Paceline"

Generate = Callable[[Workload, Sequence[list[int]]], list[Reply]]

# Repeating a list takes working attention, positions and cache, which fluent text alone does not.
_LIST = " river, candle, seven, yellow, market, violin, seven, window, pepper, harbor, cloud, tiger"
_CHECK_PROMPT = f"List:{_LIST}.\nAgain:{_LIST}.\nAgain:"


@dataclass(frozen=True)
class Engine:
    name: str
    settings: Mapping[str, Any]
    process: psutil.Process
    launch_seconds: float  # from starting the process to its first token
    generate: Generate
    seconds_so_far: Callable[[], dict[str, float]] = dict  # by kind of work, where it can say

    def run(self, workload: Workload, prompts: Sequence[list[int]]) -> list[Reply]:
        """The replies, once it is sure that the engine did all the work that was asked of it."""
        replies = self.generate(workload, prompts)
        asked = (workload.prompt_tokens, workload.output_tokens)
        for reply in replies:
            done = (reply.prompt_tokens - reply.cached_tokens, reply.output_tokens)
            if reply.error or done != asked:
                reason = reply.error or f"it computed {done} tokens (in, out), not {asked}"
                raise RuntimeError(f"{self.name} failed {workload.name}: {reason}")
        return replies

    def check(self, model: Model) -> None:
        """Stop unless the engine really computes `model`. This also warms it up."""
        prompt, expected = model.tokenizer.encode(_CHECK_PROMPT), model.tokenizer.encode(_LIST)
        (reply,) = self.run(Workload("check", 1, 1, len(prompt), len(expected), "output"), [prompt])
        if reply.text != _LIST:
            raise RuntimeError(f"{self.name} wrote {reply.text!r} where {_LIST!r} is right")

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    def peak_mib(self) -> float:
        """The most that it has held. Only Linux keeps that; elsewhere, what it holds now."""
        status = Path(f"/proc/{self.process.pid}/status")
        if status.exists():
            return int(re.findall(r"VmHWM:\s*(\d+) kB", status.read_text())[0]) / 1024
        return self.process.memory_info().rss / 2**20


@contextmanager
def start_paceline(model: Model) -> Iterator[Engine]:
    """Over HTTP, on default settings."""
    with server.serve(model.name):
        pass  # the first launch packs the weights and keeps them, as a peer's conversion does
    with server.serve(model.name) as served:

        def generate(workload: Workload, prompts: Sequence[list[int]]) -> list[Reply]:
            bodies = [
                client.completion(p, workload.output_tokens, **workload.sampling) for p in prompts
            ]
            return client.run(served.port, [client.Call(b) for b in bodies], workload.clients)

        process, spent = psutil.Process(served.pid), partial(step_time.seconds_so_far, served)
        yield Engine(PACELINE, {}, process, served.launch_seconds, generate, spent)


@contextmanager
def start_peer(peer: Peer, settings: Mapping[str, Any], model: Model) -> Iterator[Engine]:
    """In a process of its own, which times itself: no HTTP and no detokenising count against it."""
    began = time.perf_counter()
    with subprocess.Popen(
        [*peer.command, json.dumps(settings)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=CHECKOUT,
        env=os.environ | NO_TELEMETRY,
    ) as process:

        def ask(**job: Any) -> list[dict[str, Any]]:
            print(json.dumps(job), file=process.stdin, flush=True)
            line = process.stdout.readline()
            if not line:
                raise RuntimeError(f"{peer.name} ended with status {process.wait()}")
            return json.loads(line)

        def generate(workload: Workload, prompts: Sequence[list[int]]) -> list[Reply]:
            answers = ask(
                prompts=prompts, output_tokens=workload.output_tokens, clients=workload.clients
            )
            return [_reply(*pair, model) for pair in zip(prompts, answers, strict=True)]

        try:
            ask(prompts=[model.tokenizer.encode("Hello")], output_tokens=1, clients=1)
            launch_seconds = time.perf_counter() - began
            yield Engine(peer.name, settings, psutil.Process(process.pid), launch_seconds, generate)
        finally:
            server.stop(process)


def _reply(prompt: list[int], answer: Mapping[str, Any], model: Model) -> Reply:
    return Reply(
        start=answer["start"],
        token_times=answer["token_times"],
        text=b"".join(map(model.tokenizer.token_bytes, answer["tokens"])).decode(errors="replace"),
        prompt_tokens=len(prompt),
        output_tokens=len(answer["tokens"]),
    )
