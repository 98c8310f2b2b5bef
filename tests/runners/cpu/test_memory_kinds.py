"""Sliding windows and recurrent state, in blocks that the two share with full attention."""

import random
from dataclasses import replace

import numpy as np
import pytest

from paceline import _native
from paceline.models import load_model
from paceline.models.families import describe
from paceline.records import CacheLayout, Draw, Recurrence, Step, Window
from paceline.runners.cpu.packing import packed_weights
from paceline.runners.cpu.runner import cache_bytes_per_token, cache_layout
from tests.models.rows import Sequences
from tests.models.shapes import llama_shape, with_every
from tests.models.tiny_families import FAMILIES, SIZES

TOKENS = random.Random(0).choices(range(301), k=300)
DRAW = Draw(logprobs=5)


@pytest.fixture(scope="module")
def load(tiny_model):
    return lambda family: load_model(tiny_model(**SIZES | FAMILIES[family]))


class Dirty:
    """A decoder for one sequence, in whose cache every byte that it has not written is NaN."""

    def __init__(self, model, quantization="int8"):
        self.sequences = Sequences(model, quantization, TOKENS)
        self.states = [self.sequences.take(self.sequences.layout.state_blocks) for _ in range(3)]
        block_bytes = 16 * cache_bytes_per_token(model.description, quantization)
        self.cache = np.full((*self.sequences.take(1), block_bytes), 0xFF, np.uint8)
        weights, fastest = packed_weights(model, quantization, 1), _native.instruction_sets()[0]
        self._decoder = _native.Decoder(
            weights, self.cache.reshape(-1), quantization == "int8", fastest, _native.ThreadPool(3)
        )

    def row(self, start, end, **changes):
        return replace(self.sequences.row(0, start, end, DRAW), **changes)

    def run(self, *rows):
        return [reading.top for reading in self._decoder.run(Step(list(rows)))]


@pytest.mark.parametrize("quantization", ["int8", "none"])
@pytest.mark.parametrize("family", ["mistral", "qwen3", "gemma4_e", "gpt_oss"])
def test_blocks_behind_the_window_are_never_read(load, family, quantization):
    whole, cut = Dirty(load(family), quantization), Dirty(load(family), quantization)
    every_block = whole.sequences.sliding[0]
    for start, end in [(0, 120), (120, 149), (149, 150), (150, 271), (271, 272), (272, 300)]:
        row = cut.row(start, end)
        cut.cache[sorted({*every_block} - {*row.window.blocks})] = 0xFF
        assert cut.run(row) == whole.run(whole.row(start, end, window=Window(0, every_block)))
    assert row.window.start > 0
    assert cut.run(row) == whole.run(whole.row(0, 300))


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
def test_a_sequence_goes_on_from_any_state_that_a_row_left(load, family):
    dirty = Dirty(load(family))
    first, second, third = dirty.states
    expected = dirty.run(dirty.row(0, 100, recurrence=Recurrence([], [])))
    targets = [(1, first), (37, second), (38, third)]  # the last is short of the row's end
    assert dirty.run(dirty.row(0, 100, recurrence=Recurrence([], targets))) == expected

    left = dirty.cache[first + second + third]
    for tokens, state in targets:
        assert dirty.run(dirty.row(tokens, 100, recurrence=Recurrence(state, []))) == expected
    assert (dirty.cache[first + second + third] == left).all()

    in_place = Recurrence(first, [(50, second), (90, first)])
    assert dirty.run(dirty.row(1, 100, recurrence=in_place)) == expected
    for tokens, state in in_place.targets:
        assert dirty.run(dirty.row(tokens, 100, recurrence=Recurrence(state, []))) == expected


def test_tokens_without_a_readout_may_skip_the_layers_that_cache_nothing(load):
    dirty = Dirty(load("gemma4_e"))
    every_token = dirty.run(dirty.row(0, 60, prompt_logprobs=5, readout=None))
    rows = [dirty.row(0, 20, readout=None), dirty.row(20, 41), dirty.row(41, 60)]
    assert Dirty(load("gemma4_e")).run(*rows) == [every_token[40], every_token[59]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda window: None, "needs a window"),
        (lambda window: Window(-16, window.blocks * 2), "at the start of a block"),
        (lambda window: Window(8, window.blocks), "at the start of a block"),
        (lambda window: Window(32, window.blocks), "does not reach back"),
        (lambda window: Window(16, window.blocks[:5]), "too few blocks"),
        (lambda window: Window(16, [-1] * 99), "outside the cache"),
        (lambda window: Window(16, [10**6] * 99), "outside the cache"),
    ],
)
def test_a_bad_window_is_refused(load, change, message):
    dirty = Dirty(load("gemma3"))
    row = dirty.row(51, 60)
    assert (row.window.start, dirty.sequences.layout.window_blocks) == (16, 2)
    with pytest.raises(ValueError, match=message):
        dirty.run(replace(row, window=change(row.window)))


@pytest.mark.parametrize(
    ("recurrences", "message"),
    [
        (lambda a, b: [None], "needs a state"),
        (lambda a, b: [Recurrence([], [(20, a)])], "wrong number of blocks"),
        (lambda a, b: [Recurrence(a, [(20, b[1:])])], "wrong number of blocks"),
        (lambda a, b: [Recurrence([-1, *a[1:]], [])], "outside the cache"),
        (lambda a, b: [Recurrence(a, [(20, [10**6, *b[1:]])])], "outside the cache"),
        (lambda a, b: [Recurrence(a, [(10, b)])], "in order, and within their row"),
        (lambda a, b: [Recurrence(a, [(21, b)])], "in order, and within their row"),
        (lambda a, b: [Recurrence(a, [(15, b), (15, a)])], "in order, and within their row"),
        (lambda a, b: [Recurrence(a, [(15, a), (20, b)])], "only as its own last target"),
        (lambda a, b: [Recurrence(a, [(20, a)]), Recurrence(a, [])], "only as its own last"),
        (lambda a, b: [Recurrence(a, [(20, b)])] * 2, "twice in one step"),
    ],
)
def test_a_bad_recurrence_is_refused_and_harms_nothing(load, recurrences, message):
    dirty = Dirty(load("qwen3_5"))
    with pytest.raises(ValueError, match=message):
        dirty.run(*(dirty.row(10, 20, recurrence=each) for each in recurrences(*dirty.states[:2])))
    assert (dirty.cache == 0xFF).all()


@pytest.mark.parametrize("change", [{"kv_layer": 4}, {"kv_layer": -1}, {"window": 0}], ids=str)
def test_a_layer_that_reaches_outside_its_memory_is_refused(load, change):
    model = load("gemma4_e")
    changed = with_every(model, type(model.description.mixers[0]), **change)
    with pytest.raises(ValueError, match=r"only of an earlier one|a window is out of range"):
        cache_layout(changed.description, "int8")


def test_a_model_has_only_the_kinds_of_memory_that_its_layers_need(load):
    assert cache_layout(llama_shape(2, 1, 16), "int8") == CacheLayout()
    assert cache_layout(load("mistral").description, "int8") == CacheLayout(False, 21, 1, 0)
    # Of its three sliding layers, one reuses another's memory.
    sliding_bytes = 2 * 2 * (2 * 16 * 16 * 4)
    description = load("gemma4_e").description
    assert sliding_bytes <= 16 * cache_bytes_per_token(description, "none") < 2 * sliding_bytes
    assert cache_layout(description, "none") == CacheLayout(True, 21, 1, 0)


@pytest.mark.parametrize("quantization", ["int8", "none"])
@pytest.mark.parametrize(("layers", "kv_heads", "value_heads"), [(24, 2, 16), (32, 4, 32)])
def test_the_state_wastes_little_of_its_blocks(layers, kv_heads, value_heads, quantization):
    description = describe(
        SIZES
        | {"model_type": "qwen3_5_text", "head_dim": 256, "num_attention_heads": 8}
        | {"num_hidden_layers": layers, "num_key_value_heads": kv_heads}
        | {"linear_num_value_heads": value_heads}
    )
    tails = 3 * (2 * 16 + value_heads) * 128
    state_bytes = layers * 3 // 4 * (value_heads * 128 * 128 + tails) * 4
    block_bytes = 16 * cache_bytes_per_token(description, quantization)
    assert (
        1 <= cache_layout(description, quantization).state_blocks * block_bytes / state_bytes < 1.02
    )
