"""OpenVINO GenAI with int8 weights, on the best of its settings for each workload."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import server
from benchmarks.harness.client import Reply
from benchmarks.harness.prompts import Prompts
from benchmarks.speed import runs
from benchmarks.speed.engines import Contender, Engine
from benchmarks.speed.peers import install
from benchmarks.speed.reports import figures
from benchmarks.speed.workloads import Workload
from paceline.machine import granted_cpus
from paceline.models import Model

_NAME = "OpenVINO int8"
_SETTINGS = [
    {"batch_tokens": batch_tokens, "cache_type": cache_type}
    for batch_tokens in (256, 2048)
    for cache_type in ("u8", "f16")
]


def contender(model: Model, home: Path) -> Contender:
    return Contender(_NAME, False, _OpenVino(model, home).start_tuned)


class _OpenVino:
    def __init__(self, model: Model, home: Path) -> None:
        def convert(target: Path) -> None:
            packages = ["optimum-intel", "torch==2.13.0", "nncf", "openvino-tokenizers"]
            # The torchvision that comes along may not match torch, and then breaks the import.
            python, _ = install.environment(home / "openvino-export", packages, "torchvision")
            options = ["--task", "text-generation-with-past", "--weight-format", "int8"]
            command = python.with_name("optimum-cli")
            install.run(command, "export", "openvino", "-m", model.folder, *options, target)

        self._model, self._trials = model, home / "tuning.json"
        self._python, self._version = install.environment(home / "openvino", ["openvino-genai"])
        weights = home / "models" / f"{Path(model.name).name}-openvino-int8"
        self._weights = install.made_once(weights, convert)

    def start_tuned(self, workload: Workload) -> AbstractContextManager[Engine]:
        if workload.real_prompts:
            raise RuntimeError(f"{_NAME} is timed only on answers of a fixed length")
        fits_any_budget = workload.clients * workload.prompt_tokens <= 256
        choices = _SETTINGS[:2] if fits_any_budget else _SETTINGS
        return self._start(workload, max(choices, key=lambda choice: self._try(workload, choice)))

    def _try(self, workload: Workload, choice: Mapping[str, Any]) -> float:
        """Its speed with these settings. Trials are saved, and only new ones are run."""
        saved = json.loads(self._trials.read_text()) if self._trials.exists() else {}
        load = f"{workload.requests} x {workload.prompt_tokens} + {workload.output_tokens}"
        key = f"{self._version}, {self._model.name}, {granted_cpus()} threads, {load}, {choice}"
        if key in saved:
            return saved[key]
        print(f"Trying {_NAME} with {choice}", file=sys.stderr)
        with self._start(workload, choice) as engine:
            turns = runs.random_turns([workload], Prompts(self._model, seed=1))
            trials = [runs.run(engine, turn) for turn in turns]
        speed = max(tokens / s for tokens, s in (t["figures"][workload.name] for t in trials))
        if all(map(figures.was_quiet, trials)):  # or noise could weaken it for good
            self._trials.write_text(json.dumps(saved | {key: speed}, indent=1))
        return speed

    @contextmanager
    def _start(self, workload: Workload, choice: Mapping[str, Any]) -> Iterator[Engine]:
        """In a process that times itself: no HTTP and no detokenising count against it."""
        settings = {
            "threads": granted_cpus(),
            "cache_tokens": workload.cache_tokens + 512,
            **choice,
        }
        worker = "benchmarks.speed.peers.openvino_worker"
        began = time.perf_counter()
        with subprocess.Popen(
            [self._python, "-m", worker, self._weights, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=install.CHECKOUT,
            env=os.environ | install.NO_TELEMETRY,
        ) as process:

            def ask(**job: Any) -> list[dict[str, Any]]:
                print(json.dumps(job), file=process.stdin, flush=True)
                line = process.stdout.readline()
                if not line:
                    raise RuntimeError(f"{_NAME} ended with status {process.wait()}")
                return json.loads(line)

            def generate(load: Workload, prompts: Sequence[list[int]]) -> list[Reply]:
                answers = ask(
                    prompts=prompts, output_tokens=load.output_tokens, clients=load.clients
                )
                return [self._reply(*pair) for pair in zip(prompts, answers, strict=True)]

            try:
                ask(prompts=[self._model.tokenizer.encode("Hello")], output_tokens=1, clients=1)
                seconds = time.perf_counter() - began
                described = f"openvino-genai {self._version} {settings}"
                yield Engine(_NAME, described, psutil.Process(process.pid), seconds, generate)
            finally:
                server.stop(process)

    def _reply(self, prompt: list[int], answer: Mapping[str, Any]) -> Reply:
        text = b"".join(map(self._model.tokenizer.token_bytes, answer["tokens"]))
        return Reply(
            start=answer["start"],
            token_times=answer["token_times"],
            text=text.decode(errors="replace"),
            prompt_tokens=len(prompt),
            output_tokens=len(answer["tokens"]),
        )
