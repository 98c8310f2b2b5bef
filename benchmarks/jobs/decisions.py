"""What further questions on a text cost, and decisions a second under load.

    python -m benchmarks.jobs.decisions

Run it on an otherwise idle machine. It exits with 1 if a ratio misses its bound.
"""

import argparse
import json
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from statistics import median

from benchmarks.harness.prompts import Prompts
from benchmarks.harness.server import serve
from paceline.models import load_model

LONG_TOKENS, SHORT_TOKENS = 190, 30
QUESTIONS = [
    "Does the customer ask for a refund?",
    "Is the customer angry about the delivery?",
    "Does the message mention an order number?",
]
NEW_QUESTION = "Should a person look at this today?"
CHOICE = {
    "type": "choice",
    "instructions": "What is the topic of this request?",
    "criteria": dict.fromkeys(["banking", "car", "food", "travel", "work"]),
}
CLIENTS = (1, 4, 8)

# The machine's speed drifts, so whatever is compared takes turns.
RATIO_ROUNDS = 21
LOAD_ROUNDS = 3
LOAD_REQUESTS = {SHORT_TOKENS: 32, LONG_TOKENS: 16}  # in each round, for each number of clients


class Texts:
    """Texts of random words that no prefix cache has seen."""

    def __init__(self, model_name: str) -> None:
        self._model = load_model(model_name)
        self._prompts = Prompts(self._model)

    def fresh(self, tokens: int) -> str:
        words = map(self._model.tokenizer.token_bytes, self._prompts.fresh(tokens))
        return b"".join(words).decode()


def decide(port: int, text: str, questions: list[str]) -> float:
    return timed(port, text, {one: {"type": "noul", "instructions": one} for one in questions})


def timed(port: int, text: str, asked: Mapping[str, object]) -> float:
    """The seconds that one request takes, as its client sees them."""
    body = json.dumps({"model": "jev-latest", "state": text, "questions": asked})
    began = time.perf_counter()
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/systemone", body)
        response = connection.getresponse()
        reply = response.read()
    if response.status != 200:
        raise RuntimeError(f"HTTP {response.status}: {reply.decode()}")
    return time.perf_counter() - began


def sharing(port: int, texts: Texts) -> list[bool]:
    one, three, again, choice = [], [], [], []
    for _ in range(RATIO_ROUNDS):
        text = texts.fresh(LONG_TOKENS)
        one.append(decide(port, text, QUESTIONS[:1]))
        again.append(decide(port, text, [NEW_QUESTION]))
        three.append(decide(port, texts.fresh(LONG_TOKENS), QUESTIONS))
        choice.append(timed(port, texts.fresh(LONG_TOKENS), {"topic": CHOICE}))
    print(f"| On a text of {LONG_TOKENS} tokens | Median ms | Against one | Bound |")
    print("|---|---|---|---|")
    print(f"| One question | {1000 * median(one):.0f} | | |")
    rows = [("Three questions", three, 1.35), ("A new question, the text cached", again, 0.3)]
    rows.append(("A choice of five options", choice, 2.0))
    kept = []
    for name, seconds, bound in rows:
        ratio = median(own / alone for own, alone in zip(seconds, one, strict=True))
        print(f"| {name} | {1000 * median(seconds):.0f} | {ratio:.2f}x | {bound}x |")
        kept.append(ratio <= bound)
    return kept


def load(port: int, texts: Texts, tokens: int) -> bool:
    """Each client sends its next request as soon as it has the answer to its last."""
    rates: dict[int, list[float]] = {clients: [] for clients in CLIENTS}
    latencies: dict[int, list[float]] = {clients: [] for clients in CLIENTS}
    for clients in CLIENTS * LOAD_ROUNDS:
        states = [texts.fresh(tokens) for _ in range(LOAD_REQUESTS[tokens])]
        began = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            latencies[clients] += pool.map(lambda text: decide(port, text, QUESTIONS[:1]), states)
        rates[clients].append(len(states) / (time.perf_counter() - began))
    ratios = {clients: median(rates[clients]) / median(rates[1]) for clients in CLIENTS}
    for clients in CLIENTS:
        print(
            f"| {tokens} | {clients} | {median(rates[clients]):.1f} | {ratios[clients]:.2f}x "
            f"| {1000 * median(latencies[clients]):.0f} |"
        )
    return ratios[max(CLIENTS)] >= 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    texts = Texts(model)
    with serve(model) as server:
        decide(server.port, texts.fresh(LONG_TOKENS), QUESTIONS)  # to warm up
        kept = sharing(server.port, texts)
        print("\n| Text, tokens | Clients | Decisions/s | Against one client | Median ms |")
        print("|---|---|---|---|---|")
        kept += [load(server.port, texts, tokens) for tokens in LOAD_REQUESTS]
    if not all(kept):
        sys.exit("A ratio missed its bound. That for 8 clients against one is 0.9x.")


if __name__ == "__main__":
    main()
