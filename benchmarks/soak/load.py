"""Puts a server under load, and notes what its clients, its engine and its process show."""

import asyncio
import itertools
import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.server import Server
from benchmarks.soak.checks import Job, Reading, Record
from benchmarks.soak.exchange import PATIENCE_SECONDS, Told, tell
from benchmarks.soak.traffic import CACHE_TOKENS, STAGES, TEXT, Ask, Traffic
from paceline.telemetry.history import MOST_REQUESTS, MOST_STEPS

QUEUE_LIMIT = 24
OVERLOAD = 2.0

# Jobs take only what is left over, so the load comes in waves, whose mean is `OVERLOAD`.
_WAVE_SECONDS = 20.0
_BUSY_SHARE = 0.7
_HEALTH_SECONDS = 0.05
_WATCH_SECONDS = 1.0
_OUTCOMES = {None: "completed", "aborted": "aborted", "error": "failed"}


class Load:
    def __init__(self, server: Server, models: Sequence[str], seed: int) -> None:
        self._models = models
        self._port = server.port
        self._process = psutil.Process(server.pid)
        self._random = random.Random(seed)
        self._traffic = Traffic(seed)
        self._looked_back_at = time.monotonic()
        self.record = Record(kinds=self._traffic.kinds)

    async def run(self, seconds: float, capacity_seconds: float) -> None:
        record, traffic = self.record, self._traffic
        # The kernels' working space grows to fit the largest step so far, so that one comes first.
        largest = {"prompt": [999] * (CACHE_TOKENS - 1), "echo": True, "logprobs": 0}
        await self._send(Ask("largest step", TEXT, json.dumps(largest).encode()))
        for ask in traffic.largest_poolings():
            await self._send(ask)
        # Each kind is served once before the queue is full, whatever the machine's speed.
        each_kind = [*map(traffic.good, record.kinds), *(traffic.leaver() for _ in STAGES)]
        await asyncio.gather(*map(self._send, [traffic.mistake(), *each_kind]))
        # The first batch to end costs a few MiB once, and under load that would come late.
        await self._job(traffic.job(), cancel=False)
        await self._get("/health")  # the first one waits for the model's files to be hashed
        record.capacity = await self._capacity(capacity_seconds)
        await self._look_back()
        print(f"Capacity is {record.capacity:.1f} requests a second.", flush=True)
        began, good_rate = time.monotonic(), OVERLOAD * record.capacity
        record.seconds, record.warm_up = seconds, len(record.told)
        await asyncio.gather(
            *(self._send(traffic.good()) for _ in range(2 * QUEUE_LIMIT)),  # a stampede opens it
            self._waves(traffic.good, good_rate, began),
            self._waves(traffic.leaver, good_rate / 3, began),
            self._waves(traffic.mistake, good_rate / 3, began),
            self._jobs(began),
            self._repeat(self._probe_health, _HEALTH_SECONDS, began),
            self._repeat(partial(self._watch, began), _WATCH_SECONDS, began),
        )
        await self._settle()

    async def _capacity(self, seconds: float) -> float:
        """Good requests answered in a second, from as many clients as the queue holds."""
        began, answered = time.monotonic(), 0

        async def client() -> None:
            nonlocal answered
            while time.monotonic() < began + seconds:
                told = await self._send(self._traffic.good())
                answered += told.answer is not None

        await asyncio.gather(*(client() for _ in range(QUEUE_LIMIT)))
        return answered / (time.monotonic() - began)

    async def _waves(self, make: Callable[[], Ask], rate: float, began: float) -> None:
        """Arrivals at random, which wait for no reply."""
        seconds = self.record.seconds
        waves = max(1, round(seconds / _WAVE_SECONDS))
        starts = [
            (at % waves + _BUSY_SHARE * self._random.random()) * seconds / waves
            for at in range(round(rate * seconds))
        ]
        async with asyncio.TaskGroup() as sending:
            for start in sorted(starts):
                await asyncio.sleep(began + start - time.monotonic())
                sending.create_task(self._send(make()))

    async def _repeat(self, work: Callable[[], Awaitable], every: float, began: float) -> None:
        """On a schedule, so that one slow answer does not spare the server those behind it."""
        async with asyncio.TaskGroup() as working:
            for at in range(int(self.record.seconds / every)):
                await asyncio.sleep(began + at * every - time.monotonic())
                working.create_task(work())

    async def _probe_health(self) -> None:
        sent = time.monotonic()
        told, _ = await tell(self._port, Ask("errand", "/health"))
        self.record.health_seconds.append(time.monotonic() - sent)
        if told.status != 200:
            self.record.told.append(told)

    async def _watch(self, began: float) -> None:
        record = self.record
        reading = Reading(
            seconds=time.monotonic() - began,
            resident_bytes=self._process.memory_info().rss,
            history_entries=record.history_entries,
        )
        record.readings.append(reading)
        await self._look_back()

    async def _look_back(self, overlap_seconds: float = 3) -> None:
        """Note how the engine ended each recent request, and its metrics."""
        asked_at = time.monotonic()
        last = asked_at - self._looked_back_at + overlap_seconds
        for model in self._models:
            run = json.loads(await self._get(f"/run?steps=0&last={last:.0f}s&model={quote(model)}"))
            for request in run["requests"]:
                if outcome := _OUTCOMES.get(request["failure"]):  # else it was never accepted
                    self.record.engine_outcomes[request["id"]] = outcome
        self._looked_back_at = max(self._looked_back_at, asked_at)
        by_model = _metrics_by_model((await self._get("/metrics")).decode())
        self.record.history_entries = sum(map(_history_entries, by_model.values()))
        names = {name for metrics in by_model.values() for name in metrics}
        self.record.metrics = {name: sum(it[name] for it in by_model.values()) for name in names}

    async def _jobs(self, began: float) -> None:
        """One batch after another. Of every three, one is cancelled."""
        for number in itertools.count():
            if time.monotonic() > began + self.record.seconds and number > 1:
                return
            await self._job(self._traffic.job(), cancel=number % 3 == 1)

    async def _job(self, rows: list[Ask], cancel: bool) -> None:
        lines = [
            json.dumps({"custom_id": str(at), "url": row.path, "body": json.loads(row.body)})
            for at, row in enumerate(rows)
        ]
        upload = await self._upload("\n".join([*lines, "{a broken row"]))
        order = {"input_file_id": upload, "endpoint": rows[0].path, "completion_window": "24h"}
        batch = await self._errand("/v1/batches", json.dumps(order).encode())
        path, deadline = f"/v1/batches/{batch['id']}", time.monotonic() + 3 * PATIENCE_SECONDS
        while batch["status"] in ("validating", "in_progress", "cancelling"):
            if time.monotonic() > deadline:
                break
            if cancel and batch["status"] == "in_progress":
                # It may have completed meanwhile, and is then rightly refused.
                told, _ = await tell(self._port, Ask("errand", f"{path}/cancel", b""))
                self.record.told.append(replace(told, problem=None) if told.status == 400 else told)
            await asyncio.sleep(0.2)
            batch = await self._errand(path)
        job = Job(batch["status"], len(rows), [], len(await self._results(batch["error_file_id"])))
        for result in await self._results(batch["output_file_id"]):
            told = Told(rows[int(result["custom_id"])], 200, result["custom_id"])
            told.take_answer([result["response"]["body"]])
            job.answered.append(told)
        self.record.jobs.append(job)

    async def _upload(self, text: str) -> str:
        part = '--cut\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n'
        form = part % ("purpose", "", "batch") + part % ("file", '; filename="rows.jsonl"', text)
        header = "Content-Type: multipart/form-data; boundary=cut\r\n"
        return (await self._errand("/v1/files", f"{form}--cut--\r\n".encode(), header))["id"]

    async def _results(self, file_id: str | None) -> list[dict[str, Any]]:
        text = await self._fetch(f"/v1/files/{file_id}/content") if file_id else b""
        return [json.loads(line) for line in text.splitlines()]

    async def _settle(self) -> None:
        """A lost block is in no gauge, so the last request is one that needs them all."""
        whole_cache = {"prompt": [1000] * (CACHE_TOKENS - 1), "max_tokens": 1}
        await self._send(Ask("whole cache", TEXT, json.dumps(whole_cache).encode()))
        for _ in range(50):
            await self._look_back()
            if not self.record.metrics["requests_open"]:
                break
            await asyncio.sleep(0.2)
        # Nothing can end now. The long look makes up for any that a stalled machine cut short.
        await self._look_back(overlap_seconds=3600)

    async def _send(self, ask: Ask) -> Told:
        told, _ = await tell(self._port, ask)
        self.record.told.append(told)
        return told

    async def _errand(self, *request: Any) -> dict[str, Any]:
        return json.loads(await self._fetch(*request))

    async def _get(self, path: str) -> bytes:
        return await self._fetch(path, logged=False)

    async def _fetch(
        self, path: str, body: bytes | None = None, headers: str = "", logged: bool = True
    ) -> bytes:
        """For what the soak cannot go on without."""
        told, response = await tell(self._port, Ask("errand", path, body, headers=headers))
        if told.problem or told.status != 200:
            raise RuntimeError(f"{path} failed: {told.problem or told.status}")
        if logged:
            self.record.told.append(told)
        return response.body


def _metrics_by_model(text: str) -> dict[str, Counter[str]]:
    """Each sample by its name less `paceline_`, with any other label as it is written."""
    by_model = defaultdict(Counter)
    own = (it for it in text.splitlines() if it.startswith("paceline_") and "_bucket{" not in it)
    for family in text_string_to_metric_families("\n".join(own)):
        for name, labels, value, *_ in family.samples:
            model = labels.pop("model")
            others = "".join(f'{{{label}="{given}"}}' for label, given in labels.items())
            by_model[model][name.removeprefix("paceline_") + others] = value
    return by_model


def _history_entries(metrics: Counter[str]) -> int:
    """What the server keeps of one model's past: requests, refusals and steps, each to a bound."""
    ended = sum(count for name, count in metrics.items() if name.startswith("requests_total{"))
    refused, steps = metrics['refusals_total{status="429"}'], metrics["step_seconds_count"]
    return int(min(ended, MOST_REQUESTS) + min(refused, MOST_REQUESTS) + min(steps, MOST_STEPS))
