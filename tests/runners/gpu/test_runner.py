"""The GPU runner computes what transformers does, and asks little of the host."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from benchmarks.speed.accuracy import mean_kl, reference_logprobs
from paceline import LLM, SamplingParams
from paceline.errors import PacelineError
from paceline.models import load_model
from paceline.records import Draw, Row, Step
from paceline.runners import cache_bytes_per_token
from paceline.runners.gpu import readouts
from paceline.runners.gpu.runner import GpuRunner
from paceline.runners.gpu.weights import load_weights
from paceline.settings import Settings
from tests.models.gguf.writing import converted
from tests.models.tiny_families import FAMILIES, SIZES
from tests.runners.gpu.stand_in import Recording

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
GOOD = Row(0, [5, 6, 7], 3, 0, 3, [0], Draw(logprobs=1))


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model(**SMALL))


def open_runner(model, gpu, dtype=torch.float32, seats=4, step_tokens=8, context=64):
    limits = Settings(max_num_seqs=seats, max_num_batched_tokens=step_tokens, max_model_len=context)
    runner = GpuRunner(model, limits.resolved(), gpu, dtype)
    runner.allocate(256)
    return runner


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 256), k=count)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama3", torch.float32), ("qwen2", torch.float32), ("qwen3", torch.float32),
     ("qwen3", torch.bfloat16), ("smollm3", torch.float32), ("granite", torch.float32),
     ("yarn", torch.float32)],
    ids=str,
)  # fmt: skip
def test_every_family_matches_transformers(tiny_model, gpu, family, dtype):
    model = load_model(tiny_model(**SIZES, **FAMILIES[family]))
    tokens = random_tokens(18)
    expected = reference_logprobs(model, tokens)
    runner = open_runner(model, gpu, dtype, seats=1, step_tokens=1)
    everything = Draw(labels=tuple(range(301)))
    ours = [
        runner.run(Step([Row(0, tokens, 18, start, count, [3, 1], everything)]))
        .logprobs[0][0]
        .labels
        for start, count in [(0, 17), (17, 1)]  # launched one by one, and then from a graph
    ]
    if dtype == torch.float32:
        np.testing.assert_allclose(ours, expected[16:], atol=1e-4)
    else:
        assert 0 < mean_kl(expected[16:], np.array(ours)) < 3e-4
        assert runner._cache.nbytes == 256 * cache_bytes_per_token(
            model.description, "none", "cuda"
        )


@pytest.mark.gpu
def test_the_engine_matches_transformers_through_chunks_cache_hits_and_preemption(
    model, gpu, launch_on
):
    launch_on(gpu, torch.float32)
    shared = random_tokens(16)
    prompts = [shared + random_tokens(13, seed) for seed in (1, 2, 3)]
    greedy = SamplingParams(temperature=0, max_tokens=6, logprobs=2, ignore_eos=True)
    limits = {"max_num_seqs": 3, "max_num_batched_tokens": 20, "kv_cache_tokens": 80}
    with LLM(model.folder, device="cuda", policy="continuous", **limits) as llm:
        completions = llm.generate(prompts, greedy)
        completions.append(llm.generate(prompts[0], replace(greedy, n=2, max_tokens=2)))
    assert any(completion.cached_tokens for completion in completions)
    assert any(completion.timing.preemptions for completion in completions)
    for prompt, completion in zip([*prompts, prompts[0]], completions, strict=True):
        for choice in completion.choices:
            expected = reference_logprobs(model, [*prompt, *choice.tokens])[len(prompt) - 1 : -1]
            assert [*choice.tokens] == [*expected.argmax(-1)]
            chosen = [logprobs.chosen for logprobs in choice.logprobs]
            np.testing.assert_allclose(chosen, expected.max(-1), atol=1e-4)


@pytest.mark.gpu
def test_rows_of_every_kind_in_one_step(model, gpu, monkeypatch):
    monkeypatch.setattr(readouts, "_READOUTS_AT_ONCE", 2)
    tokens = random_tokens(23)
    expected = reference_logprobs(model, tokens)
    runner = open_runner(model, gpu)
    scored = Row(0, tokens, 23, 0, 18, [0, 1], None, prompt_logprobs=1)
    borrower = Row(9, tokens, 23, 16, 1, [0, 9], Draw())  # of a block that this very step writes
    first = runner.run(Step([borrower, scored]))
    assert first.tokens == {9: [expected[16].argmax()]}

    only_seven = np.packbits(np.arange(320) == 7, bitorder="little").tobytes()
    rows = [
        Row(1, tokens, 23, 18, 1, [0, 2], Draw(labels=(319, 4), logprobs=1), only_seven),
        replace(scored, start=18, count=5, readout=Draw(logprobs=3)),
        Row(2, tokens, 1, 0, 1, [4], Draw(logit_bias={8: 100}), prompt_logprobs=0),
    ]
    second = runner.run(Step(rows, copies=[(1, 2)]))  # seven tokens, in the graph for eight
    assert second.tokens == {0: [expected[22].argmax()], 1: [7], 2: [8]}
    assert second.logprobs.keys() == {0, 1}
    [masked], [plain] = second.logprobs[1], second.logprobs[0]
    assert (masked.chosen, *masked.labels) == pytest.approx(expected[18, [7, 319, 4]], abs=1e-4)
    assert [token for token, _ in masked.top] == [expected[18].argmax()]
    assert ([token for token, _ in plain.top], plain.labels) == (
        [*(-expected[22]).argsort()[:3]],
        (),
    )
    scores = first.prompt_logprobs[0] + second.prompt_logprobs[0]
    assert [s.chosen for s in scores] == pytest.approx(expected[range(22), tokens[1:]], abs=1e-4)
    assert [s.top[0][0] for s in scores] == [*expected[:22].argmax(-1)]
    assert second.prompt_logprobs[2] == []


@pytest.mark.gpu
def test_padding_writes_nothing_even_after_a_fuller_step(model, gpu):
    runner = open_runner(model, gpu)
    streams = [Row(i, [9 + i, 5], 1, 0, 1, [i], None) for i in range(4)]
    runner.run(Step(streams))
    before = runner._cache.clone()
    runner.run(Step([replace(row, start=1) for row in streams[1:]]))
    changed = (runner._cache != before).any(dim=(0, 2, 4)).nonzero().tolist()
    assert changed == [[1, 1], [2, 1], [3, 1]]  # (block, position)


def test_a_step_is_one_replay_and_one_wait_however_many_rows(model, stand_in):
    runner = open_runner(model, stand_in, seats=3)
    draw = Draw(temperature=1.0, logprobs=2, labels=(1,), presence_penalty=1, logit_bias={3: 1})
    calls = []
    for count in (1, 3):
        stand_in.waits = stand_in.replays = 0
        rows = [Row(i, [5], 1, 0, 1, [i], draw, allowed=b"\xff" * 40) for i in range(count)]
        with Recording(run_kernels=True) as recording:
            runner.run(Step(rows))
        assert (stand_in.replays, stand_in.waits) == (1, 1)
        calls.append(len(recording.calls))
    assert calls[0] == calls[1]


def test_tables_that_outgrow_the_graphs_buffer_are_launched_without_one(model, stand_in):
    runner = open_runner(model, stand_in)
    replayed = runner.run(Step([GOOD]))
    launched = runner.run(Step([replace(GOOD, blocks=[1] * 999)]))
    assert stand_in.replays == 1
    assert launched.logprobs[0][0].chosen == pytest.approx(replayed.logprobs[0][0].chosen, abs=1e-5)


@pytest.mark.gpu
def test_a_bad_step_is_refused_and_harms_nothing(tiny_model, gpu):
    runner = open_runner(load_model(tiny_model(**SMALL, num_hidden_layers=1)), gpu, step_tokens=1)
    before = runner.run(Step([GOOD]))
    for change, message in [
        ({"tokens": [5] * 17, "count": 17}, "too few blocks"),
        ({"blocks": [16]}, "outside the cache"),
        ({"blocks": [-1]}, "outside the cache"),
        ({"start": -1}, "past its tokens"),
        ({"count": 4}, "past its tokens"),
        ({"count": 0}, "at least one token"),
        ({"tokens": [320] * 3}, "outside the vocabulary"),
        ({"tokens": [5, 6, 320], "count": 2, "prompt_logprobs": 0}, "outside the vocabulary"),
        ({"readout": Draw(logit_bias={-1: 1.0})}, "outside the vocabulary"),
        ({"readout": Draw(labels=(320,))}, "outside the vocabulary"),
        ({"allowed": b"\xff"}, "a bit for every token"),
    ]:
        with pytest.raises(ValueError, match=message):
            runner.run(Step([replace(GOOD, **change)]))
    with pytest.raises(ValueError, match="a copy names a block outside"):
        runner.run(Step([], copies=[(0, 16)]))
    with pytest.raises(RuntimeError, match="a mask allows no token"):
        runner.run(Step([replace(GOOD, allowed=bytes(40))]))
    assert runner.run(Step([GOOD])) == before


@pytest.mark.gpu
def test_weights_that_are_not_numbers_are_refused(model, gpu, tmp_path):
    weights = shutil.copytree(model.folder, tmp_path / "model") / "model.safetensors"
    tensors = load_file(weights)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = np.nan
    save_file(tensors, weights)
    with pytest.raises(PacelineError, match="holds weights that are NaN"):
        open_runner(load_model(weights.parent), gpu)


@pytest.mark.gpu
def test_a_gguf_file_is_dequantized(model, gpu, tmp_path):
    from_file = load_model(converted(model.folder).write(tmp_path / "a.gguf", lambda name: "Q4_0"))
    loaded = load_weights(from_file, gpu, torch.float32).layers[1].query_key_value
    parts = from_file.description.attentions[1].projections
    expected = np.concatenate([from_file.checkpoint[part].read() for part in parts])
    np.testing.assert_array_equal(loaded.cpu(), expected)
