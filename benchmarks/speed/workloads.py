"""The loads that the speed benchmark runs, the figure of each, and the best it could be."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from benchmarks.harness.client import Reply
from paceline.models import ModelDescription

_CACHED_VALUE_BYTES = 2  # float16


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int  # each sends its next request when its last has ended
    requests: int
    prompt_tokens: int
    output_tokens: int
    counts: Literal["decode", "output", "prompt"]  # which tokens the figure counts, per second
    repeats: int = 1  # runs in a round: short ones are the noisiest, and the cheapest to repeat
    # A side check runs on Paceline alone, and is compared with the workload that it varies.
    varies: str | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)
    neighbour: bool = False

    def tokens_per_second(self, replies: Sequence[Reply]) -> float:
        if self.counts == "decode":
            seconds = sum(reply.end - reply.token_times[0] for reply in replies)
        else:
            seconds = max(reply.end for reply in replies) - min(reply.start for reply in replies)
        return self._counted_tokens / seconds

    def limit(
        self, model: ModelDescription, bytes_per_second: float, multiply_adds_per_second: float
    ) -> float:
        """The figure if prefill and decode each ran at whichever ceiling holds it back.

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
        return self._counted_tokens / (decode if self.counts == "decode" else prefill + decode)

    @property
    def _counted_tokens(self) -> int:
        each = {
            "decode": self.output_tokens - 1,  # the first comes out of the prefill
            "output": self.output_tokens,
            "prompt": self.prompt_tokens,
        }
        return self.requests * each[self.counts]


SOLO = Workload("solo", 1, 1, 128, 128, "decode", repeats=3)
CHAT = Workload("chat", 16, 32, 128, 128, "output")
PREFILL = Workload("prefill", 1, 1, 1024, 1, "prompt", repeats=3)
LONG = Workload("long", 8, 8, 1024, 64, "output")
SAMPLING = replace(
    CHAT, name="sampling", varies="chat", sampling={"temperature": 0.8, "top_p": 0.9}
)
NEIGHBOUR = replace(SOLO, name="neighbour", varies="solo", neighbour=True)

# Chat comes first, so that the memory after it owes nothing to the others.
SUITES: Mapping[str, Sequence[Workload]] = {
    "135M": (CHAT, SAMPLING, SOLO, NEIGHBOUR, PREFILL, LONG),
    "1.7B": (replace(CHAT, requests=16, output_tokens=64), replace(SOLO, repeats=1)),
}
