"""Drafts change no token and no logprob, on the real kernels, whoever proposes them."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import psutil
import pytest

from paceline import LLM, PacelineError, SamplingParams
from paceline.engine import launch, loop
from paceline.engine.drafting.draft_model import DraftModel
from paceline.engine.sizing import cache_tokens_for
from paceline.models import load_model
from paceline.runners import cache_layout
from paceline.scheduling import StepCost
from paceline.scheduling.speculation import Guess, Speculator
from paceline.settings import Settings
from tests.conftest import SMOL
from tests.models.tiny_families import FAMILIES, SIZES

KINDS_OF_MEMORY = ["llama3", "mistral", "gemma4_e", "qwen3_5", "lfm2"]
SCHEMA = {
    "type": "object",
    "properties": {"is_it_raining": {"type": "boolean"}, "why": {"maxLength": 9, "type": "string"}},
    "required": ["is_it_raining", "why"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True)
def free_rows(monkeypatch):
    """A machine on which drafts pay, however busy this one is."""
    cost = StepCost(step=1e-3, decode_token=1e-6, prompt_token=1e-6)
    monkeypatch.setattr(StepCost, "refined", lambda cost, *_: cost)
    monkeypatch.setattr(launch, "starting_cost", lambda *_: cost)
    monkeypatch.setattr(DraftModel, "seconds", lambda *_: 1e-9)
    monkeypatch.setattr(loop.Masks.__module__ + ".BUDGET_SECONDS", 60)


@pytest.fixture
def folder(tiny_model, family):
    return tiny_model(**SIZES | deepcopy(FAMILIES[family]))


def random_requests(chance, count):
    start = [chance.randrange(3, 259) for _ in range(40)]
    for seed in range(count):
        prompt = start[: chance.choice([5, 33, 40])] + [chance.randrange(3, 259)] * 4
        options = {
            "temperature": chance.choice([0, 0.7, 1.5]),
            "top_p": chance.choice([1, 0.8]),
            "n": chance.choice([1, 1, 2]),
            "max_tokens": chance.choice([3, 40, 70]),
            "min_tokens": chance.choice([0, 3]),
            "logprobs": chance.choice([None, 2]),
        }
        options |= chance.choice(
            [
                {"repetition_penalty": 1.5},
                {"presence_penalty": 1, "frequency_penalty": 0.5},
                {"stop": ["e", "T", "7", "ab"]},
                {"stop_token_ids": list(range(100, 112)), "min_tokens": 3},
                {"json_schema": SCHEMA},
                {"regex": "[a-f]{5} and [0-9]{20}"},
            ]
        )
        yield prompt, SamplingParams(seed=seed, **options)


@pytest.mark.parametrize("family", KINDS_OF_MEMORY)
def test_a_proposer_that_is_right_wrong_or_random_by_turns(folder, monkeypatch):
    chance = random.Random(0)
    requests = list(random_requests(chance, 18))
    with LLM(folder, speculation=False, threads=1) as llm:
        plain = [llm.generate([prompt], params)[0] for prompt, params in requests]
    assert not any(each.timing.drafted_tokens for each in plain)

    class Moody(loop.Lookup):
        def _guess(self, draft):
            sequence = draft.sequence
            answer = plain[sequence.request.draws[0].seed].choices[sequence.index].tokens
            at = sequence.output_tokens + len(draft.tokens)
            right = answer[min(at, len(answer) - 1)]
            return Guess(
                [right, right, right, (right + 1) % 301, chance.randrange(301)][at // 3 % 5], 0.9
            )

    def ask(request):
        leaving = llm.stream(request[0], SamplingParams(seed=0, max_tokens=50))
        next(leaving)
        leaving.close()
        return llm.generate([request[0]], request[1])[0]

    monkeypatch.setattr(loop, "Lookup", Moody)
    layout = cache_layout(load_model(folder).description, "int8")
    tight = {"max_num_batched_tokens": 24, "gap": 60, "policy": "continuous"}
    one_request = cache_tokens_for(Settings(**tight).resolved(), layout, 128)
    timings = []
    for cache_tokens in (one_request * 3 // 2, one_request * 40):  # to preempt, and to draft freely
        with LLM(folder, kv_cache_tokens=cache_tokens, threads=2, **tight) as llm:
            with ThreadPoolExecutor(9) as clients:
                drafted = list(clients.map(ask, requests))
            llm.generate([[5]], SamplingParams(max_tokens=1))  # after which the last abort is done
            assert llm._engine._scheduler.memory.pool.held_blocks == 0
        assert [each.choices for each in drafted] == [each.choices for each in plain]
        timings += [each.timing for each in drafted]
    assert sum(t.drafted_tokens for t in timings) > sum(t.accepted_tokens for t in timings) > 50
    assert any(timing.preemptions for timing in timings)


@pytest.mark.parametrize("family", KINDS_OF_MEMORY)
def test_a_draft_model_guesses_what_it_would_say_itself_after_any_rejection(folder, monkeypatch):
    """The model drafts for itself, so each guess must be the likeliest token at its place."""
    judged, learn = [], Speculator.learn

    def check(speculator, result):
        for draft in speculator._drafts:
            read = result.logprobs[draft.sequence.id]
            for offset, proposer, guess in draft.guesses:
                if isinstance(proposer, DraftModel) and offset < len(read):
                    judged.append(guess.token == read[offset].top[0][0])
        learn(speculator, result)

    prompts = [[*range(3, 150), *range(3, 150)], [7, 8, 9]]
    params = SamplingParams(temperature=0.15, seed=1, max_tokens=80, logprobs=1, ignore_eos=True)
    with LLM(folder, speculation=False, threads=1) as llm:
        plain = llm.generate(prompts, params)
    monkeypatch.setattr(Speculator, "learn", check)
    with LLM(folder, draft_model=str(folder), gap=60, threads=2) as llm:
        for _ in range(2):  # the second time from its own prefix cache
            drafted = llm.generate(prompts, params)
            assert [each.choices for each in drafted] == [each.choices for each in plain]
        assert llm._engine._loop._draft_model._memory.pool.held_blocks == 0
    assert len(judged) > 100
    assert all(judged)
    assert all(0 < each.timing.accepted_tokens < each.timing.drafted_tokens for each in drafted)


def test_a_real_model_copies_in_few_steps_and_a_grammar_gives_its_keys_for_nothing():
    text = "The quick brown fox jumps over the lazy dog, and then it runs far into the dark wood."
    weather = [{"role": "user", "content": "Is it raining?"}]
    with LLM(SMOL, gap=60) as llm:
        copied = llm.generate(f"{text} " * 3 + "The", SamplingParams(temperature=0, max_tokens=20))
        filled = llm.chat(weather, SamplingParams(temperature=0, json_schema=SCHEMA))
    assert copied.timing.accepted_tokens > 10
    assert filled.timing.accepted_tokens >= 5


def test_a_draft_model_takes_no_threads_of_its_own(tiny_model):
    def native_threads():
        return psutil.Process().num_threads() - threading.active_count()

    folder = tiny_model()
    before = native_threads()
    with LLM(folder, threads=20, draft_model=str(folder)):
        assert 19 <= native_threads() - before < 2 * 19


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model):
    with pytest.raises(PacelineError, match=r"--draft-model .* has another vocabulary"):
        LLM(SMOL, draft_model=str(tiny_model()))
    with pytest.raises(PacelineError, match="exclude each other"):
        LLM(SMOL, draft_model=SMOL, speculation=False)
