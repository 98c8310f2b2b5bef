"""Paceline and its peers behind one interface: a process that takes prompts and gives replies."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import client, server
from benchmarks.harness.client import Reply
from benchmarks.speed import step_time
from benchmarks.speed.workloads import Workload
from paceline.machine import granted_cpus
from paceline.models import Model

Generate = Callable[[Workload, Sequence[list[int]]], list[Reply]]

# Repeating a list takes working attention, positions and cache, which fluent text alone does not.
_LIST = " river, candle, seven, yellow, market, violin, seven, window, pepper, harbor, cloud, tiger"
_CHECK_PROMPT = f"List:{_LIST}.\nAgain:{_LIST}.\nAgain:"


@dataclass(frozen=True)
class Engine:
    name: str
    settings: str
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
            if reply.error or (done != asked and not workload.real_prompts):
                reason = reply.error or f"it computed {done} tokens (in, out), not {asked}"
                raise RuntimeError(f"{self.name} failed {workload.name}: {reason}")
        return replies

    def check(self, model: Model) -> None:
        """Stop unless the engine really computes `model`. This also warms it up."""
        prompt = model.tokenizer.encode(_CHECK_PROMPT)
        expected = model.tokenizer.encode(_LIST, add_start=False)
        # As a real prompt, since ik_llama.cpp goes on ignoring end tokens once a request has asked
        # it to. With tokens to spare, since it can stop a whole draft short of `max_tokens`.
        load = Workload("check", 1, 1, len(prompt), 2 * len(expected), "output", real_prompts=True)
        (reply,) = self.generate(load, [prompt])
        if not reply.text.startswith(_LIST):
            raise RuntimeError(reply.error or f"it wrote {reply.text!r} where {_LIST!r} is right")

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    def peak_mib(self) -> float:
        """The most that it has held. Only Linux keeps that; elsewhere, what it holds now."""
        status = Path(f"/proc/{self.process.pid}/status")
        if status.exists():
            return int(re.findall(r"VmHWM:\s*(\d+) kB", status.read_text())[0]) / 1024
        return self.process.memory_info().rss / 2**20


@dataclass(frozen=True)
class Contender:
    """An engine that is launched anew for each workload, with the settings that suit it."""

    name: str
    ours: bool
    start: Callable[[Workload], AbstractContextManager[Engine]]

    @classmethod
    def from_command(cls, name: str, command: Sequence[str], ours: bool = False) -> "Contender":
        return cls(name, ours, partial(_start_server, name, command, ours))


@contextmanager
def _start_server(
    name: str, command: Sequence[str], ours: bool, workload: Workload
) -> Iterator[Engine]:
    sizes = {"slots": workload.clients, "context": workload.cache_tokens, "threads": granted_cpus()}
    for key, size in sizes.items():
        command = [word.replace(f"{{{key}}}", str(size)) for word in command]
    with server.launch(command) as served:

        def generate(workload: Workload, prompts: Sequence[list[int]]) -> list[Reply]:
            more = {"ignore_eos": not workload.real_prompts, **workload.sampling}
            bodies = [client.completion(p, workload.output_tokens, **more) for p in prompts]
            return client.run(served.port, [client.Call(b) for b in bodies], workload.clients)

        spent = partial(step_time.seconds_so_far, served) if ours else dict
        process = psutil.Process(served.pid)
        yield Engine(name, " ".join(command), process, served.launch_seconds, generate, spent)
