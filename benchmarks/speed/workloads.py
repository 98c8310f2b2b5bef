"""The loads that the speed benchmark runs, the figure of each, and the best it could be."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from benchmarks.harness.client import Reply
from paceline.models import ModelDescription

_CACHED_VALUE_BYTES = 2
_LARGE_PARAMETERS = 250e6  # in the layers, for each token

Counts = Literal["decode", "output", "prompt"]
Figures = dict[str, tuple[int, float]]  # by name: tokens, and the seconds that they took


def decoding(replies: Sequence[Reply]) -> tuple[int, float]:
    """An answer's first token comes out of the prefill, so it is left out."""
    tokens = sum(reply.output_tokens - 1 for reply in replies)
    return tokens, sum(reply.end - reply.token_times[0] for reply in replies)


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int  # each sends its next request when its last has ended
    requests: int
    prompt_tokens: int
    output_tokens: int
    counts: Counts  # which tokens the figure counts, per second
    runs: int = 3
    # A side check runs on Paceline alone, and is compared with the workload that it varies.
    varies: str | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)
    neighbour: bool = False
    real_prompts: bool = False  # then answers end by themselves, and both lengths are only bounds

    @property
    def cache_tokens(self) -> int:
        """Enough for every client, and for its drafts, so that a peer never has to preempt."""
        return self.clients * (self.prompt_tokens + self.output_tokens + 64)

    @property
    def counted(self) -> dict[str, Counts]:
        """What each of its figures counts. The answer to a long prompt gives a second."""
        if self.counts == "prompt" and self.output_tokens > 1:
            return {self.name: "prompt", f"{self.name}, decoding": "decode"}
        return {self.name: self.counts}

    def figures(self, replies: Sequence[Reply]) -> Figures:
        began = min(reply.start for reply in replies)
        last_first_token = max(reply.token_times[0] for reply in replies)
        ended = max(reply.end for reply in replies)
        figures = {
            "decode": decoding(replies),
            "output": (sum(reply.output_tokens for reply in replies), ended - began),
            "prompt": (sum(reply.prompt_tokens for reply in replies), last_first_token - began),
        }
        return {name: figures[counts] for name, counts in self.counted.items()}

    def limits(
        self, model: ModelDescription, bytes_per_second: float, multiply_adds_per_second: float
    ) -> dict[str, float]:
        """Each figure if prefill and decode each ran at whichever ceiling holds it back.

        A weight is one byte, read once for all the clients, and nothing else takes any time.
        """
        output_layer = model.vocab_size * model.hidden_size
        body = model.active_layer_parameters
        # A key's score and a value's share.
        per_pair = sum(2 * mixer.heads * mixer.head_dim for mixer in model.attentions)
        cached_values = sum(2 * mixer.kv_heads * mixer.head_dim for mixer in model.attentions)
        cache_bytes = cached_values * _CACHED_VALUE_BYTES
        waves = math.ceil(self.requests / self.clients)

        def seconds(read_bytes: float, multiply_adds: float) -> float:
            return max(read_bytes / bytes_per_second, multiply_adds / multiply_adds_per_second)

        prompt, steps = self.prompt_tokens, self.output_tokens - 1
        prefill = seconds(
            waves * (body + output_layer),
            self.requests * (prompt * (body + per_pair * (prompt + 1) / 2) + output_layer),
        )
        context = prompt + self.output_tokens / 2  # the mean over the decode steps
        decode = steps * seconds(
            waves * (body + output_layer) + self.requests * context * cache_bytes,
            self.requests * (body + output_layer + context * per_pair),
        )
        rates = {
            "decode": steps / decode if steps else 0,
            "output": self.output_tokens / (prefill + decode),
            "prompt": prompt / prefill,
        }
        return {name: self.requests * rates[counts] for name, counts in self.counted.items()}


SOLO = Workload("solo", 1, 1, 128, 128, "decode", runs=9)  # short runs are the noisiest
CHAT = Workload("chat", 16, 32, 128, 128, "output")
PREFILL = Workload("prefill", 1, 1, 1024, 1, "prompt", runs=9)
LONG = Workload("long", 8, 8, 1024, 64, "output")
DEEP = Workload("deep", 1, 1, 6000, 64, "prompt")


def suite(model: ModelDescription) -> dict[str, Workload]:
    """Chat comes first, since launch and memory are reported for the first. On a large model it is
    shorter, or one run of a peer would take many minutes."""
    large = model.active_layer_parameters > _LARGE_PARAMETERS
    chat = replace(CHAT, requests=16, output_tokens=64) if large else CHAT
    sampled = {"temperature": 0.8, "top_p": 0.9}
    sampling = replace(chat, name="sampling", varies="chat", sampling=sampled)
    neighbour = replace(SOLO, name="neighbour", varies="solo", neighbour=True)
    return {w.name: w for w in (chat, sampling, SOLO, neighbour, PREFILL, LONG, DEEP)}
