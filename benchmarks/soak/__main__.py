"""Holds a real server at twice its capacity, and checks that it stays up and loses nothing.

    python -m benchmarks.soak           # 15 minutes of load
    python -m benchmarks.soak --short   # under a minute in all; no check of time can fail it

The exit status is 1 if a check fails.
"""

import argparse
import gc
import json
import random
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.harness.server import serve
from benchmarks.soak.checks import CHECKS, Record, health_is_quick
from benchmarks.soak.exchange import Told, tell
from benchmarks.soak.load import OVERLOAD, QUEUE_LIMIT, Load
from benchmarks.soak.traffic import CACHE_TOKENS, OTHER_MODELS, Ask

_OPTIONS = (
    *("--kv-cache-tokens", str(CACHE_TOKENS), "--max-num-seqs", "12"),
    *("--max-concurrent-requests", str(QUEUE_LIMIT), "--log-format", "json"),
    *("--max-num-batched-tokens", "96"),  # so that a warm-up reaches it on a slow machine too
)
_FAULTS_SHOWN = 5


def soak(model: str, seconds: float, capacity_seconds: float, compared: int, seed: int) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with serve(model, *OTHER_MODELS, *_OPTIONS, log=log) as server:
            load = Load(server, [model, *OTHER_MODELS], seed)
            try:
                uvloop.run(load.run(seconds, capacity_seconds))
            except Exception:
                print(f"The server's log ends:\n{log.read_text()[-4000:]}", file=sys.stderr)
                raise
        record = load.record
        record.log = [_log_line(text) for text in log.read_text().splitlines()]
    # The launcher sent one request of its own.
    first = record.request_lines[0]
    record.told.append(Told(Ask("launch", first["path"]), 200, first["id"], left=True))
    with serve(model, *OTHER_MODELS, "--no-prefix-cache", "--no-speculation") as alone:
        for told in _sample(record, compared, random.Random(seed)):
            again, _ = uvloop.run(tell(alone.port, replace(told.ask, leaves=None)))
            record.solo.append((told, again))
    return record


def _log_line(text: str) -> dict[str, Any]:
    try:
        return json.loads(text)
    except ValueError:  # nothing but a crash writes past the logger
        return {"level": "error", "message": text}


def _sample(record: Record, count: int, chance: random.Random) -> list[Told]:
    """Of each kind in turn, answers that were preempted, that had drafts, and that were plain."""
    groups = defaultdict(list)
    for told in chain(record.told, *(job.answered for job in record.jobs)):
        if told.answer and told.ask.kind not in ("largest step", "whole cache"):
            groups[told.ask.kind, told.preemptions > 0, told.drafted_tokens > 0].append(told)
    turns = zip_longest(*(chance.sample(group, len(group)) for group in groups.values()))
    return [told for turn in turns for told in turn if told][:count]


def report(record: Record, timed: bool) -> bool:
    """Print each check's verdict, and return whether all those that count have passed."""
    print(f"Offered {OVERLOAD * record.capacity:.1f} good requests a second, {record.seconds:g} s.")
    passed = True
    for name, check in CHECKS.items():
        figure, faults = check(record)
        counts = timed or check is not health_is_quick
        passed &= not (faults and counts)
        print(f"{'note' if not counts else 'FAIL' if faults else 'ok':<5}{name}: {figure}")
        for fault in faults[:_FAULTS_SHOWN]:
            print(f"       {fault}")
        if len(faults) > _FAULTS_SHOWN:
            print(f"       and {len(faults) - _FAULTS_SHOWN:,} more")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--short", action="store_true", help="the form that CI runs")
    parser.add_argument("--seconds", type=float, help="of load; 900, or 20 in the short form")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    seconds, capacity_seconds, compared = (20, 1, 50) if arguments.short else (900, 30, 300)
    gc.disable()  # a collection of all that has been noted would be timed as the server's delay
    record = soak(
        arguments.model, arguments.seconds or seconds, capacity_seconds, compared, arguments.seed
    )
    sys.exit(not report(record, timed=not arguments.short))


if __name__ == "__main__":
    main()
