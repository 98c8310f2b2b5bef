"""Runs the simulator for the page's sliders.

It runs in a process of its own, since in a server's process it would keep the GIL from the engine.
"""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict
from string import ascii_uppercase
from typing import Any

from paceline.errors import InvalidRequest, PacelineError
from paceline.telemetry.findings import Tile, setbacks, with_findings
from paceline.telemetry.reasons import why_queued
from paceline.telemetry.run import Run
from paceline.telemetry.words import plural, seconds
from paceline.timers import timeout
from paceline.web.presets import PRESETS, STOPS

MAX_SIMULATION_SECONDS = 20

_SETTINGS = ("policy", "max_num_seqs", "kv_cache_tokens")
_CHOICES = {**STOPS, "preset": tuple(PRESETS), "scripted": (False, True)}


def controls() -> dict[str, Any]:
    """What the page builds its sliders from."""
    return {"stops": STOPS, "presets": {name: asdict(each) for name, each in PRESETS.items()}}


def checked_question(given: Mapping[str, Any]) -> dict[str, Any]:
    for name, choices in _CHOICES.items():
        if given.get(name) not in choices:
            raise InvalidRequest(f"{name} must be one of {', '.join(map(str, choices))}", name)
    return {name: choices[choices.index(given[name])] for name, choices in _CHOICES.items()}


async def answer_in_subprocess(question: Mapping[str, Any]) -> bytes:
    """The run file for a checked question, with its findings and its `outcome`."""
    # The server's own settings must not reach a simulation whose sliders say otherwise.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PACELINE_")}
    command = [sys.executable, "-P", "-m", __name__, json.dumps(question)]
    process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
    try:
        async with timeout(MAX_SIMULATION_SECONDS):
            run, _ = await asyncio.to_thread(process.communicate)
    except TimeoutError:
        problem = f"this takes over {MAX_SIMULATION_SECONDS} s to simulate"
        raise InvalidRequest(f"{problem}; try fewer or shorter requests") from None
    finally:
        process.kill()
    if process.returncode:
        raise PacelineError("the simulator failed; the log has the cause")
    return run


def answer(question: Mapping[str, Any]) -> Run:
    from paceline.capacity.simulation.experiment import simulate

    preset, count, rate = PRESETS[question["preset"]], question["requests"], question["rate"]
    names = ascii_uppercase if count <= len(ascii_uppercase) else range(1, count + 1)
    even = [(str(names[n]), rate and n / rate, question["output_tokens"]) for n in range(count)]
    rows = [
        {"id": id, "arrival": at, "prompt_tokens": question["prompt_tokens"], "output_tokens": out}
        for id, at, out in (question["scripted"] and preset.script) or even
    ]
    settings = {name: question[name] for name in _SETTINGS}
    return simulate(rows, cost=preset.cost, steps=True, **settings)


def outcome(run: Run) -> dict[str, Any]:
    """The step that shows what bound the run, and the tiles that go with it."""
    summary, steps = run.summary, run.steps or []
    # A limit that lasts outranks a step's budget, which only makes newcomers take turns.
    held = [n for n, step in enumerate(steps) if step.waiting and step.held_by != "step_budget"]
    among = held or range(len(steps))
    index = max(among, key=lambda n: (steps[n].running, steps[n].waiting), default=None)
    running, waiting = (0, 0) if index is None else (steps[index].running, steps[index].waiting)
    when = "while others wait" if waiting else "at the peak"
    why = f"because {why_queued(steps[index or 0], run.settings)}" if waiting else "nobody is held"
    events = [plural(summary.preemptions, "preemption")] * bool(summary.preemptions) + setbacks(run)
    tiles = [
        Tile("Run at once", str(running), f"of {plural(summary.requests, 'request')}, {when}"),
        Tile("Wait", str(waiting), why),
        Tile("Mean wait", seconds(summary.wait.mean), f"longest {seconds(summary.wait.max)}"),
        Tile("All done after", seconds(summary.finished_at), ", ".join(events) or "no preemptions"),
    ]
    return {"step": index, "tiles": tiles}


if __name__ == "__main__":
    os.nice(10)  # real requests come first
    result = answer(json.loads(sys.argv[1]))
    sys.stdout.write(with_findings(result, outcome=outcome(result)))
