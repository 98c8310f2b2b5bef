"""Drives the real scheduler on a virtual clock, and remembers every step."""

import itertools
import random
from collections import defaultdict, deque
from dataclasses import dataclass

from paceline.records import FULL_ATTENTION, CacheScope, Draw, StepResult
from paceline.scheduling import Request, Scheduler, StepCost, is_decode
from paceline.settings import Settings

POLICIES = ["static", "continuous", "waiting-ratio", "deadline"]
SMALL_CPU = "step=0.005,prompt_token=0.001,decode_token=0.001,context_token=0.0000008"

_unused_tokens = itertools.count(10**6, 10**6)


def request(id, prompt, output, arrival=0.0, n=1, user=None, **more):
    """`prompt` is tokens, or the length of a prompt that shares nothing with any other."""
    if isinstance(prompt, int):
        prompt = range(first := next(_unused_tokens), first + prompt)
    more.setdefault("scope", CacheScope(user))
    return Request(str(id), prompt, [Draw(choice=i) for i in range(n)], output, arrival, **more)


def ttft(request):
    return request.account.first_token_at - request.arrival


@dataclass
class Seen:
    start: float
    end: float
    prefill: dict
    decode: list
    preempted: list
    finished: list
    copies: int
    running: int

    @property
    def seconds(self):
        return self.end - self.start


class Drive:
    def __init__(
        self, cost=SMALL_CPU, noise=0.0, believed_cost=None, layout=FULL_ATTENTION, **settings
    ):
        self.cost = StepCost.parse(cost)
        self.scheduler = Scheduler(
            Settings(**settings).resolved(), StepCost.parse(believed_cost or cost), layout
        )
        self.now = 0.0
        self.steps = []
        self.token_times = defaultdict(list)
        self._noise = lambda chance=random.Random(0): chance.uniform(1 - noise, 1 + noise)  # noqa: B008

    def add(self, *requests):
        for each in requests:
            self.scheduler.add(each)
        return requests

    def step(self):
        step = self.scheduler.plan(self.now)
        if step is None:
            return None
        running, start = self.scheduler.load().running, self.now
        self.now += self.cost.seconds(step.work) * self._noise()
        prefill, decode, tokens = defaultdict(int), [], {}
        for sequence, row in zip(step.sequences, step.rows, strict=True):
            if is_decode(row):
                decode.append(sequence.request.id)
            else:
                prefill[sequence.request.id] += row.count
            if row.readout:
                tokens[sequence.id] = [sequence.index]
                self.token_times[sequence.request.id].append(self.now)
        finished = [ended.id for ended in self.scheduler.commit(step, StepResult(tokens), self.now)]
        preempted = [sequence.request.id for sequence in step.preempted]
        self.steps.append(
            Seen(start, self.now, prefill, decode, preempted, finished, len(step.copies), running)
        )
        return self.steps[-1]

    def run(self, *requests, until=lambda: False):
        """Add each request when it arrives, and step until there is nothing left to do."""
        pending = deque(sorted(requests, key=lambda each: each.arrival))
        while not until():
            while pending and pending[0].arrival <= self.now:
                self.scheduler.add(pending.popleft())
            if not self.step():
                if not pending:
                    break
                self.now = pending[0].arrival
        return requests

    def largest_gap(self, id):
        return max(b - a for a, b in itertools.pairwise(self.token_times[str(id)]))

    def computed_prompt_tokens(self):
        return sum(sum(step.prefill.values()) for step in self.steps)
