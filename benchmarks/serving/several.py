"""Several models on one server: chat beside an endless embedding job, and two that are swapped.

    python -m benchmarks.serving.several beside
    python -m benchmarks.serving.several swap

Each ends with PASS or FAIL, and exits accordingly. `swap` reads /proc, so it needs Linux.
"""

import argparse
import http.client
import itertools
import json
import math
import random
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from benchmarks.harness import client
from benchmarks.harness.server import serve
from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

_WORDS = re.findall(r"\b[a-z]{2,}\b", Path(__file__).parents[2].joinpath("LICENSE").read_text())
_WARM_UP_SECONDS = 4
_JOB_ALONE_SECONDS = 16


def beside(seconds: float, rate: float, texts: int, senders: int) -> bool:
    """The job is an ordinary client's: each sender posts its next texts when it has its vectors."""
    calls = _chats([SMALL], seconds, rate)
    with serve(SMALL, EMBEDDER) as server, _job(server.port, texts, senders) as done:
        time.sleep(_WARM_UP_SECONDS)  # replies come in lumps, and the first ones late
        began = time.perf_counter()
        time.sleep(min(seconds, _JOB_ALONE_SECONDS))
        joined = time.perf_counter()
        replies = client.run(server.port, calls)
        ended = time.perf_counter()
    answered = [reply for reply in replies if not reply.error]
    on_time = sum(reply.ttft <= DEFAULT_TTFT_SECONDS for reply in answered) / len(replies)
    gaps = [gap for reply in answered for gap in reply.gaps]
    kept = sum(gap <= DEFAULT_GAP_SECONDS for gap in gaps) / len(gaps)
    alone, shared = (_texts_a_second(done, *span) for span in ((began, joined), (joined, ended)))
    print(f"Chat: {len(replies)} requests at {rate:g} a second, {len(answered)} answered")
    print(f"First token: {_spread([reply.ttft for reply in answered])}; {on_time:.1%} on time")
    print(f"Gap: {_spread(gaps)}; {kept:.1%} on time")
    print(f"Job: {alone:.0f} texts a second alone, and {shared:.0f} beside chat")
    return _verdict(on_time >= 0.99 and shared > 0, "99% of first tokens on time, beside a job")


def swap(seconds: float, rate: float, bound_mib: int) -> bool:
    """Besides the arrivals, two clients keep the first model from ever being idle."""
    calls, stop = _chats([SMALL, LARGER], seconds, rate), threading.Event()

    def keep_busy(port: int) -> list[client.Reply]:
        replies, call = [], client.Call(client.completion("Once", 64, model=SMALL))
        while not stop.is_set():
            replies += client.run(port, [call] * 8, clients=2)
        return replies

    options = LARGER, "--max-memory", f"{bound_mib}MiB"
    with serve(SMALL, *options) as server, ThreadPoolExecutor(1) as apart:
        busy = apart.submit(keep_busy, server.port)
        try:
            arrivals = client.run(server.port, calls)
        finally:
            stop.set()
        steady = busy.result()
        process = psutil.Process(server.pid)
        peak_mib = sum(map(_peak_mib, [process, *process.children(recursive=True)]))
        metrics = _ask(server.port, "GET", "/metrics").decode()
    loads = sum(map(int, re.findall(r"^paceline_model_loads_total\S+ (\d+)", metrics, re.M)))
    wanted = [call.body["max_tokens"] for call in calls] + [64] * len(steady)
    replies = [*arrivals, *steady]
    lost = Counter(
        reply.error or "cut short"
        for reply, tokens in zip(replies, wanted, strict=True)
        if reply.error or reply.output_tokens != tokens
    )
    print(f"{len(replies)} requests, {lost.total()} lost {dict(lost) or ''}; {loads} loads")
    for model in (SMALL, LARGER):
        own = [r for r, call in zip(arrivals, calls, strict=True) if call.body["model"] == model]
        print(f"First token of {model}: {_spread([r.ttft for r in own if not r.error])}")
    print(f"Peak resident memory since the launch, with child processes: {peak_mib:.0f} MiB")
    holds = not lost and peak_mib <= bound_mib and loads >= seconds / 30
    return _verdict(holds, f"swapped with no request lost, under {bound_mib} MiB")


def _chats(models: Sequence[str], seconds: float, rate: float) -> list[client.Call]:
    """Poisson arrivals, with questions of 10 to 150 words and answers of 16 to 64 tokens."""
    chance, calls, at = random.Random(0), [], 0.0
    while (at := at + chance.expovariate(rate)) < seconds:
        body = client.completion("", chance.randint(16, 64), model=chance.choice(models))
        del body["prompt"]
        body["messages"] = [{"role": "user", "content": _text(chance, 10, 150)}]
        calls.append(client.Call(body, at, "/v1/chat/completions"))
    return calls


def _text(chance: random.Random, fewest_words: int, most_words: int) -> str:
    return " ".join(chance.choices(_WORDS, k=chance.randint(fewest_words, most_words)))


@contextmanager
def _job(port: int, texts: int, senders: int) -> Iterator[list[tuple[float, int]]]:
    """Gives when each reply came, and how many vectors it had."""
    done, stop, chance = [], threading.Event(), random.Random(1)
    inputs = ([_text(chance, 40, 160) for _ in range(texts)] for _ in range(8))
    body = {"model": EMBEDDER, "encoding_format": "base64"}  # as OpenAI's client asks
    bodies = [json.dumps(body | {"input": each}) for each in inputs]

    def send() -> None:
        for text in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle(bodies)):
            vectors = json.loads(_ask(port, "POST", "/v1/embeddings", text))["data"]
            done.append((time.perf_counter(), len(vectors)))

    with ThreadPoolExecutor(senders) as pool:
        sending = [pool.submit(send) for _ in range(senders)]
        try:
            yield done
        finally:
            stop.set()
        for each in sending:
            each.result()


def _ask(port: int, method: str, path: str, body: str | None = None) -> bytes:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(f"{path} gave {reply.status}: {reply.read().decode()}")
        return reply.read()


def _texts_a_second(done: Sequence[tuple[float, int]], start: float, end: float) -> float:
    return sum(texts for at, texts in done if start < at <= end) / (end - start)


def _peak_mib(process: psutil.Process) -> float:
    """The kernel's own high-water mark, which no sampling can miss."""
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
    )


def _spread(seconds: Sequence[float]) -> str:
    ordered = sorted(seconds) or [math.nan]
    ranks = {"p50": 0.5, "p99": 0.99, "worst": 1}
    at = {name: ordered[math.ceil(rank * len(ordered)) - 1] for name, rank in ranks.items()}
    return ", ".join(f"{name} {1000 * value:.0f} ms" for name, value in at.items())


def _verdict(holds: bool, claim: str) -> bool:
    print(f"{'PASS' if holds else 'FAIL'}: {claim}")
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["beside", "swap"])
    parser.add_argument("--seconds", type=float, default=170)
    parser.add_argument("--rate", type=float, help="chats a second; default 1.5, or 0.5 for swap")
    parser.add_argument("--texts", type=int, default=64, help="in each request of the job")
    parser.add_argument("--senders", type=int, default=4, help="of the job's requests")
    parser.add_argument("--bound-mib", type=int, default=780)
    given = parser.parse_args()
    if given.what == "beside":
        sys.exit(not beside(given.seconds, given.rate or 1.5, given.texts, given.senders))
    sys.exit(not swap(given.seconds, given.rate or 0.5, given.bound_mib))


if __name__ == "__main__":
    main()
