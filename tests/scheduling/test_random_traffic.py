"""Random arrivals, aborts and failures in tiny caches, with every promise checked at every step.

Prompts use two tokens, so that they keep sharing their starts.
"""

import random
import zlib
from collections import Counter

import pytest

from paceline.errors import InvalidRequest
from paceline.records import BLOCK_TOKENS, StepResult
from paceline.scheduling import Scheduler, Status, StepCost, Work
from paceline.settings import Settings
from tests.scheduling.harness import POLICIES, SMALL_CPU, request


def next_token(context, choice):
    return zlib.crc32(bytes([*context, choice])) % 2


class Memory:
    """A runner whose cache holds, like real keys and values, a digest of all up to each token."""

    def __init__(self, blocks):
        self.blocks = [[None] * BLOCK_TOKENS for _ in range(blocks)]

    def run(self, step, fail):
        for source, target in step.copies:
            self.blocks[target] = self.blocks[source].copy()
        users = Counter(block for row in step.rows for block in row.blocks)
        result = StepResult({})
        for row in step.rows:
            end, digest = row.start + row.count, 0
            assert row.count > 0
            assert (row.readout is not None) == (end == len(row.tokens))
            for position, token in enumerate(row.tokens[:end]):
                digest = hash((digest, token))
                block, slot = row.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS
                if position >= row.start:
                    assert users[block] == 1, "a block that is written must be nobody else's"
                    self.blocks[block][slot] = "garbage" if fail else digest
                elif not fail:
                    assert self.blocks[block][slot] == digest, "a row must read its own context"
            if row.readout:
                result.tokens[row.sequence_id] = [next_token(row.tokens, row.readout.choice)]
                if row.tokens[-5:] == [1] * 5:
                    result.stopped.add(row.sequence_id)
        return result


def answer_alone(prompt, choice, max_tokens):
    tokens = list(prompt)
    for _ in range(max_tokens):
        stops = tokens[-5:] == [1] * 5
        tokens.append(next_token(tokens, choice))
        if stops:
            return tokens, "stop"
    return tokens, "length"


class Trial:
    def __init__(self, policy, seed):
        self.chance = chance = random.Random(seed)
        self.settings = Settings(
            policy=policy,
            kv_cache_tokens=chance.choice([32, 70, 128, 256]),
            max_num_seqs=chance.choice([1, 2, 4, 16]),
            max_num_batched_tokens=chance.choice([1, 7, 16, 50, 384]),
            prefix_cache=chance.random() < 0.8,
            ttft=chance.choice([0.001, 0.02, 0.2, None]),
            gap=chance.choice([0.001, 0.015, None]),
            preset=chance.choice([None, None, "offline"]),
        )
        self.cost = StepCost.parse(SMALL_CPU)
        self.scheduler = Scheduler(self.settings.resolved(), self.cost)
        self.memory = Memory(self.settings.kv_cache_tokens // BLOCK_TOKENS)
        self.starts = [chance.choices([0, 1], k=80) for _ in range(2)]
        self.now = 0.0
        self.live, self.ended, self.seen = [], [], Counter()

    def run(self, arrivals):
        for _ in range(20_000):
            while arrivals and self.chance.random() < 0.25:
                arrivals -= 1
                self.arrive(arrivals)
            if self.live and self.chance.random() < 0.01:
                self.end(self.scheduler.abort(self.chance.choice(self.live), self.now))
            self.step()
            self.audit()
            if not (arrivals or self.live):
                return
        pytest.fail("some request never ended")

    def arrive(self, id):
        chance = self.chance
        start = chance.choice(self.starts)[: chance.choice([0, 15, 16, 17, 32, 33, 48, 70])]
        n = chance.choice([1, 1, 2, 5])
        branches = [chance.choices([0, 1], k=chance.choice([0, 1, 3, 20])) for _ in range(n)]
        new = request(
            id,
            start + chance.choices([0, 1], k=chance.choice([0, 0, 1, 9])),
            chance.choice([1, 2, 20, 40]),
            self.now,
            n=n,
            branches=branches if start and chance.random() < 0.3 else (),
            background=chance.random() < 0.3,
            user=chance.choice([None, "a", "a", "a", "b"]),
        )
        try:
            self.scheduler.add(new)
        except InvalidRequest:
            return
        self.live.append(new)

    def step(self):
        step = self.scheduler.plan(self.now)
        assert step or not self.live, "there is work, so there must be a step"
        if step:
            assert step.work == Work.of(step.rows)
            assert sum(row.count for row in step.rows) <= self.settings.max_num_batched_tokens
            self.seen.update(copies=len(step.copies), preemptions=len(step.preempted))
            fail = self.chance.random() < 0.01
            result = self.memory.run(step, fail)
            self.now += self.cost.seconds(step.work)
            if fail:
                self.end(self.scheduler.fail(step, self.now))
            else:
                self.end(self.scheduler.commit(step, result, self.now))

    def end(self, requests):
        for ended in requests:
            self.live.remove(ended)  # raises if it has ended before
            self.ended.append(ended)

    def audit(self):
        load = self.scheduler.load()
        unfinished = [s for r in self.live for s in r.sequences if not s.finish_reason]
        seated = [sequence for sequence in unfinished if sequence.blocks]
        assert seated == [sequence for sequence in unfinished if sequence.status != Status.WAITING]
        held = {block for sequence in seated for block in sequence.blocks}
        assert (load.requests, load.running) == (len(self.live), len(seated))
        assert load.waiting == len(unfinished) - len(seated)
        assert load.running <= self.settings.max_num_seqs
        assert load.kv_tokens == len(held) * BLOCK_TOKENS
        assert load.kv_tokens + load.idle_cached_tokens <= self.settings.kv_cache_tokens

    def check_outcomes(self):
        for ended in self.ended:
            self.seen.update([ended.outcome], cached=ended.account.cached_tokens)
            timing = ended.timing(ended.account.ended_at)
            assert timing.total_ms == pytest.approx(
                1000 * (ended.account.ended_at - ended.arrival), abs=0.01
            )
            assert ended.account.cached_tokens < ended.prompt_tokens
            assert self.settings.prefix_cache or not ended.account.cached_tokens
            assert self.scheduler.abort(ended, self.now) == []
            if ended.outcome == "finished":
                assert timing.other_ms == pytest.approx(0, abs=0.01)
                for sequence in ended.sequences:
                    branch = ended.branches[sequence.index] if ended.branches else []
                    prompt = ended.prompt + branch
                    room = self.scheduler.max_length - len(prompt)
                    alone = answer_alone(prompt, sequence.index, min(ended.max_tokens, room))
                    assert (sequence.tokens, sequence.finish_reason) == alone

    def check_that_every_block_is_free(self):
        whole_cache = request("whole", [2] * (self.scheduler.max_length - 1), 1, self.now)
        self.scheduler.add(whole_cache)
        assert len(self.scheduler.plan(self.now).rows[0].blocks) == len(self.memory.blocks)


@pytest.mark.parametrize("policy", POLICIES)
def test_no_block_leaks_or_is_misread_and_every_request_ends_once(policy):
    seen = Counter()
    for seed in range(60):
        trial = Trial(policy, seed)
        trial.run(arrivals=20)
        trial.check_outcomes()
        trial.check_that_every_block_is_free()
        seen += trial.seen
    # Otherwise the traffic has become too tame to show anything.
    assert seen.keys() >= {"finished", "aborted", "failed", "cached", "copies"}
    assert (seen["preemptions"] > 0) == (policy != "waiting-ratio")
