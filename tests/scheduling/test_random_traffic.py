"""Random arrivals, aborts and failures in tiny caches, with every promise checked at every step.

Prompts use two tokens, so that they keep sharing their starts.
"""

import random
import zlib
from collections import Counter
from itertools import accumulate

import pytest

from paceline.errors import InvalidRequest
from paceline.records import BLOCK_TOKENS, CacheLayout, StepResult
from paceline.scheduling import Scheduler, Status, StepCost, Work
from paceline.scheduling.speculation import Guess, Speculator
from paceline.settings import Settings
from tests.scheduling.harness import POLICIES, SMALL_CPU, request


def next_token(context, choice):
    return zlib.crc32(bytes([*context, choice])) % 2


LAYOUTS = {
    "full": CacheLayout(),
    "sliding": CacheLayout(full_attention=False, window_tokens=20, window_blocks=1),
    "full and sliding": CacheLayout(window_tokens=17, window_blocks=2),
    "full and recurrent": CacheLayout(state_blocks=2),
    "all kinds": CacheLayout(window_tokens=5, window_blocks=1, state_blocks=3),
}


class Memory:
    """A runner whose cache holds, like real keys and values, a digest of all up to each token."""

    def __init__(self, blocks, layout):
        self.blocks = [[None] * BLOCK_TOKENS for _ in range(blocks)]
        self.layout = layout

    def run(self, step, fail):
        for source, target in step.copies:
            self.blocks[target] = self.blocks[source].copy()
        users = Counter(block for row in step.rows for block in blocks_of(row))
        result = StepResult({})
        for row in step.rows:
            assert row.count > 0
            assert (row.readout is not None) == (row.start + row.count == len(row.tokens))
            tokens = [*row.tokens[: row.start + row.count], *row.drafts]
            digests = list(
                accumulate(tokens, lambda digest, token: hash((digest, token)), initial=0)
            )
            for cell, digest, written in self.cells(row, digests):
                block, slot = cell
                if written:
                    assert users[block] == 1, "a block that is written must be nobody else's"
                    self.blocks[block][slot] = "garbage" if fail else digest
                elif not fail:
                    assert self.blocks[block][slot] == digest, "a row must read its own context"
            if row.readout:
                self.sample(row, result)
        return result

    def cells(self, row, digests):
        """Each place that the row reads or writes, with what belongs there."""
        layout, parts = self.layout, self.layout.window_blocks
        for position, digest in enumerate(digests[1:]):
            slot, written = position % BLOCK_TOKENS, position >= row.start
            if layout.full_attention:
                yield (row.blocks[position // BLOCK_TOKENS], slot), digest, written
            for part in range(parts if position > row.start - layout.window_tokens else 0):
                assert position >= row.window.start
                block = row.window.blocks[(position - row.window.start) // 16 * parts + part]
                yield (block, slot), ("window", part, digest), written
        if layout.state_blocks:
            source, targets = row.recurrence.source, row.recurrence.targets
            assert all(row.start < tokens < len(digests) for tokens, _ in targets)
            assert all(set(blocks).isdisjoint(source) for _, blocks in targets[:-1])
            for tokens, blocks in [(row.start, source)][: row.start] + targets:
                assert len(blocks) == layout.state_blocks
                for part, block in enumerate(blocks):
                    yield (block, 0), ("state", part, digests[tokens]), tokens > row.start

    def sample(self, row, result):
        sampled = result.tokens[row.sequence_id] = []
        for draft in [*row.drafts, None]:
            context = [*row.tokens, *sampled]
            sampled.append(next_token(context, row.readout.choice))
            if context[-5:] == [1] * 5:
                result.stopped.add(row.sequence_id)
            if draft != sampled[-1] or row.sequence_id in result.stopped:
                return


def blocks_of(row):
    blocks = {*row.blocks, *(row.window.blocks if row.window else ())}
    if recurrence := row.recurrence:
        blocks = blocks.union(recurrence.source, *(each for _, each in recurrence.targets))
    return blocks


class MoodyProposer:
    """Is right, wrong or random by turns, and always sure of itself."""

    def __init__(self, chance):
        self.chance = chance

    def seconds(self, drafts):
        return 0

    def propose(self, drafts, allowance):
        return [self.guess(draft) for draft in drafts], 0

    def guess(self, draft):
        right = next_token([*draft.sequence.tokens, *draft.tokens], draft.sequence.index)
        moods = [right, right, right, 1 - right, self.chance.randrange(2)]
        return Guess(moods[draft.sequence.length // 7 % 5], self.chance.random())

    def forget(self, sequence):
        pass


def answer_alone(prompt, choice, max_tokens):
    tokens = list(prompt)
    for _ in range(max_tokens):
        stops = tokens[-5:] == [1] * 5
        tokens.append(next_token(tokens, choice))
        if stops:
            return tokens, "stop"
    return tokens, "length"


class Trial:
    def __init__(self, policy, layout, seed):
        self.chance = chance = random.Random(seed)
        per_token = layout.full_attention + layout.window_blocks
        self.settings = Settings(
            policy=policy,
            kv_cache_tokens=chance.choice([32, 70, 128, 256]) * per_token
            + 32 * layout.state_blocks,
            max_num_seqs=chance.choice([1, 2, 4, 16]),
            max_num_batched_tokens=chance.choice([1, 7, 16, 50, 384]),
            prefix_cache=chance.random() < 0.8,
            ttft=chance.choice([0.001, 0.02, 0.2, None]),
            gap=chance.choice([0.001, 0.015, None]),
            preset=chance.choice([None, None, "offline"]),
        )
        self.cost = StepCost.parse(SMALL_CPU)
        self.scheduler = Scheduler(self.settings.resolved(), self.cost, layout)
        self.speculator = Speculator(self.scheduler, [MoodyProposer(chance)] * (seed % 2))
        self.memory = Memory(self.settings.kv_cache_tokens // BLOCK_TOKENS, layout)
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
        step = self.scheduler.plan(self.now, self.speculator.add_drafts)
        assert step or not self.live, "there is work, so there must be a step"
        if step:
            assert step.work == Work.of(step.rows)
            tokens = sum(row.count + len(row.drafts) for row in step.rows)
            assert tokens <= self.settings.max_num_batched_tokens
            self.seen.update(copies=len(step.copies), preemptions=len(step.preempted))
            fail = self.chance.random() < 0.01
            result = self.memory.run(step, fail)
            self.now += self.cost.seconds(step.work)
            if fail:
                self.end(self.scheduler.fail(step, self.now))
            else:
                self.speculator.learn(result)
                self.end(self.scheduler.commit(step, result, self.now))

    def end(self, requests):
        for ended in requests:
            self.live.remove(ended)  # raises if it has ended before
            self.ended.append(ended)

    def audit(self):
        load = self.scheduler.load()
        unfinished = [s for r in self.live for s in r.sequences if not s.finish_reason]
        seated = [s for s in unfinished if s.blocks or s.window or s.states]
        assert seated == [sequence for sequence in unfinished if sequence.status != Status.WAITING]
        held = {block for sequence in seated for block in self.scheduler.memory.held(sequence)}
        assert (load.requests, load.running) == (len(self.live), len(seated))
        assert load.waiting == len(unfinished) - len(seated)
        assert load.running <= self.settings.max_num_seqs
        assert load.kv_tokens == len(held) * BLOCK_TOKENS
        assert load.kv_tokens + load.idle_cached_tokens <= self.settings.kv_cache_tokens

    def check_outcomes(self):
        for ended in self.ended:
            account = ended.account
            self.seen.update([ended.outcome], cached=account.cached_tokens)
            self.seen.update(accepted=account.accepted_tokens, drafted=account.drafted_tokens)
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
                    most = (self.scheduler.max_length or 999) - len(prompt)
                    alone = answer_alone(prompt, sequence.index, min(ended.max_tokens, most))
                    assert (sequence.tokens, sequence.finish_reason) == alone

    def check_that_every_block_is_free(self):
        blocks = self.scheduler.memory.pool.take(len(self.memory.blocks))
        assert sorted(blocks) == list(range(len(self.memory.blocks)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("policy", POLICIES)
def test_no_block_leaks_or_is_misread_and_every_request_ends_once(policy, layout):
    seen = Counter()
    for seed in range(60 if layout == "full" else 16):
        trial = Trial(policy, LAYOUTS[layout], seed)
        trial.run(arrivals=20)
        trial.check_outcomes()
        trial.check_that_every_block_is_free()
        seen += trial.seen
    # Otherwise the traffic has become too tame to show anything.
    assert seen.keys() >= {"finished", "aborted", "failed", "cached"}
    assert seen["drafted"] > seen["accepted"] > 0
    assert (seen["copies"] > 0) == (layout == "full")
    assert (seen["preemptions"] > 0) == (policy != "waiting-ratio")
