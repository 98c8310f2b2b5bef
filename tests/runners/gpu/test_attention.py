"""The attention kernels on their own, against PyTorch's attention over unpaged keys."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.runners.gpu.attention import Attention, offsets
from tests.models.shapes import llama_shape
from tests.runners.gpu.stand_in import StandIn


def shape(heads, kv_heads, head_dim):
    return llama_shape(heads, kv_heads, head_dim).mixers[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "dtype", "rows"),
    [
        # Streams: two short ones beside one that is split into more parts than merge at once.
        (shape(2, 1, 128), torch.bfloat16, [(2200, 1), (0, 1), (16, 1)]),
        # A chunk that straddles two spans, so that its first tokens see nothing of the second.
        (shape(3, 1, 22), torch.float32, [(125, 6), (70, 1), (0, 45)]),
        (shape(2, 2, 256), torch.bfloat16, [(0, 67), (130, 1)]),
        (shape(24, 1, 8), torch.float32, [(40, 1), (3, 1)]),
    ],
    ids=["split", "mixed", "widest-ungrouped", "large-group"],
)
def test_paged_attention(gpu, model, dtype, rows):
    torch.manual_seed(0)
    gpu.processors = 8
    starts, counts = np.array(rows).T
    table_sizes = -(-(starts + counts) // 16)
    tables = torch.randperm(table_sizes.sum(), dtype=torch.int32)
    cache = torch.full(
        (len(tables), 2 * model.kv_heads, 16, model.head_dim), torch.nan, dtype=dtype
    )
    queries = 2 * torch.randn(counts.sum(), model.heads, model.head_dim, dtype=dtype)
    expected = []
    parts = zip(rows, tables.split([*table_sizes]), queries.split([*counts]), strict=True)
    for (start, count), table, own in parts:
        positions = torch.arange(start + count)
        cached = torch.randn(start + count, 2 * model.kv_heads, model.head_dim, dtype=dtype)
        cache[table[positions // 16], :, positions % 16] = cached
        expected += torch.nn.functional.scaled_dot_product_attention(
            own.transpose(0, 1).double(),
            *cached.transpose(0, 1).double().chunk(2),
            attn_mask=positions <= positions[start:, None],
            enable_gqa=True,
        ).transpose(0, 1)

    attention = Attention(model, gpu)
    tasks, merges = (
        gpu.upload(np.int32(plan).ravel())
        for plan in attention.plan(starts, counts, offsets(table_sizes))
    )
    queries, cache, tables = (tensor.to(gpu.place) for tensor in (queries, cache, tables))
    attended = torch.empty_like(queries)
    attention.attend(queries, model.scale, cache, tables, tasks, merges, counts.max() > 1, attended)
    error = 1e-5 if dtype == torch.float32 else 1.5e-2
    torch.testing.assert_close(attended.cpu().double(), torch.stack(expected), atol=error, rtol=0)


def test_one_long_context_is_spread_over_the_device_and_many_short_ones_are_not():
    attention = Attention(shape(32, 8, 128), StandIn(processors=132))
    starts, ones = np.array([100_000] + [300] * 255), np.ones(256, int)
    _, merges = attention.plan(starts, ones, ones)
    assert merges[0, 1] > 32
    assert (merges[1:, 1] == 1).all()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 9000), st.integers(1, 70)), min_size=1, max_size=12),
    st.integers(1, 40),
)
def test_tasks_cover_each_context_once_and_fit_what_graphs_and_sums_have_room_for(rows, processors):
    attention = Attention(shape(7, 1, 2), StandIn(processors))
    starts, counts = np.array(rows).T
    tasks, merges = attention.plan(starts, counts, starts)
    assert len(tasks) <= counts.sum() + attention.tasks_to_fill
    assert merges[:, 1].max() <= attention.tasks_to_fill
    seen, sums = np.zeros(counts.sum(), int), []
    for first, tokens, position, _, parts, first_sum, begin, end in tasks:
        visible = np.minimum(end, position + np.arange(tokens) + 1) - begin
        seen[first : first + tokens] += np.maximum(visible, 0)
        sums += range(first_sum, first_sum + tokens * parts, parts) if parts > 1 else []
    assert [*seen] == [start + i + 1 for start, count in rows for i in range(count)]
    assert sorted(sums) == [at + i for at, parts in merges if parts > 1 for i in range(parts)]
    assert len({*sums}) == len(sums) <= len(attention._sums)
