"""Compares each kernel with plain PyTorch at launch, since a wrong one would give fluent nonsense.

The inputs are a few tokens at the model's own sizes, so these are the binaries that will serve.
The references run on the host, and round less than the kernels do.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from torch.nn import functional

from paceline.errors import PacelineError
from paceline.models import ModelDescription
from paceline.models.description import Mlp
from paceline.records import BLOCK_TOKENS, Draw, Row, StepResult
from paceline.runners.gpu import fused
from paceline.runners.gpu.attention import Attention
from paceline.runners.gpu.device import Device
from paceline.runners.gpu.draws import DrawWriter, mix
from paceline.runners.gpu.inputs import InputBuilder
from paceline.runners.gpu.readouts import Readouts
from paceline.runners.gpu.sampling import sample

Comparison = tuple[str, torch.Tensor, torch.Tensor]  # a kernel, its result, and PyTorch's

_TOLERANCE = 0.02  # five times the rounding of bfloat16


def check_kernels(model: ModelDescription, device: Device, dtype: torch.dtype) -> None:
    for kernel, result, expected in Comparisons(model, device, dtype).all():
        tolerance = _TOLERANCE if expected.is_floating_point() else 0  # tokens must be equal
        if not torch.allclose(result.double(), expected.double(), tolerance, tolerance):
            raise PacelineError(
                f"on the {device.name}, the kernel for {kernel} disagrees with PyTorch, so answers "
                "would be wrong; give --device cpu"
            )


class Comparisons:
    def __init__(self, model: ModelDescription, device: Device, dtype: torch.dtype) -> None:
        self._model, self._device, self._dtype = model, device, dtype
        self._layer = model.layers[0]  # the others take the same kernels, with rope or without
        self._attention_block = model.attentions[0]
        self._random = torch.Generator().manual_seed(0)

    def all(self) -> Iterator[Comparison]:
        yield from self._norm_and_gate()
        yield from self._rope()
        # Each step has a short context, and one that is split and merged.
        yield self._attention("attention in decode", [(299, 1), (3, 1)])
        yield self._attention("attention in prefill", [(125, 6), (0, 5)])
        yield self._sampling()
        yield from self._readouts()

    def _norm_and_gate(self) -> Iterator[Comparison]:
        width, eps = self._model.hidden_size, self._layer.mixer_norm.eps
        hidden, gain = 4 * self._normal(3, width), self._normal(width)
        normed = fused.rms_norm(self._upload(hidden), self._upload(gain), eps)
        yield "RMS norm", self._download(normed), functional.rms_norm(hidden, [width], gain, eps)
        mlp = self._layer.feed_forward
        assert isinstance(mlp, Mlp)  # support.py refuses the rest
        gate_up = self._normal(3, 2 * mlp.intermediate_size)
        gate, up = gate_up.chunk(2, 1)
        gated = fused.silu_and_mul(self._upload(gate_up))
        yield "SiLU", self._download(gated), functional.silu(gate) * up

    def _rope(self) -> Iterator[Comparison]:
        block, norms = self._attention_block, self._attention_block.key_norm
        slots = torch.tensor([BLOCK_TOKENS + 2, 5, -1])  # the last is padding
        projected = self._normal(3, block.heads + 2 * block.kv_heads, block.head_dim)
        gains, angles = self._normal(2, block.head_dim), self._normal(3, block.head_dim // 2)
        cache = self._normal(2, 2 * block.kv_heads, BLOCK_TOKENS, block.head_dim)
        written, place = self._upload(cache), self._device.place
        queries = fused.rope_and_store_kv(
            block, self._upload(projected), self._upload(gains) if norms else None,
            angles.cos().to(place), angles.sin().to(place), slots.int().to(place), written,
        )  # fmt: skip

        def rotated(heads: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
            if norms:
                heads = functional.rms_norm(heads, [block.head_dim], gain, norms.eps)
            turned = torch.complex(*heads.chunk(2, 2)) * (1j * angles[:, None]).exp()
            return torch.cat([turned.real, turned.imag], 2)

        query, key, value = projected.split_with_sizes([block.heads, *[block.kv_heads] * 2], 1)
        yield "rope", self._download(queries), rotated(query, gains[0]).flatten(1)
        stored = torch.cat([rotated(key, gains[1]), value], 1)
        cache[slots[:2] // BLOCK_TOKENS, :, slots[:2] % BLOCK_TOKENS] = stored[:2]
        yield "the KV cache", self._download(written), cache

    def _attention(self, name: str, spans: list[tuple[int, int]]) -> Comparison:
        block, blocks = self._attention_block, 20
        cache = self._normal(blocks, 2 * block.kv_heads, BLOCK_TOKENS, block.head_dim)
        rows, queries, expected = [], [], []
        query_size = 2 / (block.scale * block.head_dim**0.5)  # so that scores spread alike
        for number, (start, tokens) in enumerate(spans):
            end, table = start + tokens, torch.randperm(blocks, generator=self._random)
            rows.append(Row(number, [0] * end, end, start, tokens, table.tolist(), None))
            queries.append(self._normal(block.heads, tokens, block.head_dim, size=query_size))
            keys, values = cache[table].transpose(0, 1).flatten(1, 2)[:, :end].chunk(2)
            visible = torch.arange(end) <= torch.arange(start, end)[:, None]
            attend = functional.scaled_dot_product_attention
            expected.append(
                attend(queries[-1], keys, values, visible, scale=block.scale, enable_gqa=True)
            )

        attention = Attention(block, self._device)
        layout = InputBuilder(attention, self._model.vocab_size, len(rows)).build(rows, blocks)
        inputs = layout.shape.inputs(self._device.upload(layout.packed(layout.shape)))
        query = self._upload(torch.cat(queries, 1).transpose(0, 1))
        attended = torch.zeros_like(query)
        attention.attend(
            query, block.scale, self._upload(cache), inputs.tables, inputs.tasks, inputs.merges,
            inputs.has_prefill, attended,
        )  # fmt: skip
        return name, self._download(attended), torch.cat(expected, 1).transpose(0, 1)

    def _sampling(self) -> Comparison:
        """Eight tokens hold all the weight, so no draw lies where rounding would decide it."""
        vocab_size = self._model.vocab_size
        likely = torch.linspace(0, vocab_size - 1, 8).long().tolist()
        logits = torch.full([vocab_size], -90.0)
        logits[likely] = torch.tensor([1.0, 3.5, 2.0, 4.0, 0.5, 3.0, 2.5, 1.5])
        allowed = np.isin(np.arange(vocab_size), likely[1::2])
        mask = np.packbits(allowed, bitorder="little").tobytes()
        hot = Draw(temperature=3.0, seed=1)
        draws = [  # without any one of these settings, its row would pick another token
            hot, replace(hot, top_k=3), replace(hot, top_p=0.4), replace(hot, min_p=0.7),
            Draw(repetition_penalty=2.0), Draw(presence_penalty=1.0), Draw(frequency_penalty=0.4),
            Draw(logit_bias={likely[7]: 3.0}),
        ]  # fmt: skip
        rows = [Row(i, [0, likely[3], likely[3]], 1, 2, 1, [], d) for i, d in enumerate(draws)]
        rows.append(replace(rows[0], sequence_id=len(rows), allowed=mask))
        records = self._device.upload(DrawWriter(vocab_size, len(rows)).write(rows))
        picked = sample(self._upload(logits.repeat(len(rows), 1)), records)
        expected = torch.tensor([_pick(logits, row) for row in rows])
        return "sampling", self._download(picked), expected

    def _readouts(self) -> Iterator[Comparison]:
        """Small whole numbers give logits that are exact in bfloat16."""
        hidden, output = self._normal(2, 8).round(), self._normal(self._model.vocab_size, 8).round()
        row = Row(0, [0, 5], 2, 0, 2, [], Draw(logprobs=3, labels=(7, 1)), prompt_logprobs=0)
        readouts, result = Readouts(self._upload(output), self._device, 1), StepResult({})
        result.prompt_logprobs[0] = []
        finishes = readouts.queue(self._upload(hidden), [row])
        self._device.wait()
        for finish in finishes:
            finish(result)
        first, last = (hidden @ output.T).log_softmax(1)
        (read,), (scored,) = result.logprobs[0], result.prompt_logprobs[0]
        ours = [scored.chosen, read.chosen, *read.labels, *(logprob for _, logprob in read.top)]
        expected = torch.stack([first[5], last.max(), last[7], last[1], *last.topk(3).values])
        yield "logprobs", torch.tensor(ours), expected
        yield "the output layer", torch.tensor(result.tokens[0][0]), last.argmax()

    def _normal(self, *shape: int, size: float = 1.0) -> torch.Tensor:
        """Values in float32 that the device's type holds exactly."""
        return (size * torch.randn(shape, generator=self._random)).to(self._dtype).float()

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous().to(self._device.place, self._dtype, copy=True)

    def _download(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = self._device.download(tensor)
        self._device.wait()
        return copy


def _pick(logits: torch.Tensor, row: Row) -> int:
    """The token that `sampling` should pick for a row whose prompt has no likely token."""
    draw, scores = row.readout, logits.double()
    assert draw is not None
    for token in set(answer := row.tokens[row.prompt_tokens :]):
        scores[token] /= draw.repetition_penalty
        scores[token] -= draw.presence_penalty + answer.count(token) * draw.frequency_penalty
    for token, bias in draw.logit_bias.items():
        scores[token] += bias
    if row.allowed:
        bits = np.unpackbits(np.frombuffer(row.allowed, np.uint8), bitorder="little")
        scores[bits[: len(scores)] == 0] = -torch.inf
    if not draw.temperature:
        return int(scores.argmax())
    weights = ((scores - scores.max()) / draw.temperature).exp()
    if draw.top_k:
        weights *= weights >= weights.topk(draw.top_k).values[-1]
    nucleus = draw.top_p * weights.sum()
    weights *= weights >= draw.min_p
    key = mix(mix(mix(draw.seed) ^ draw.choice) ^ len(row.tokens))
    for attempt in count():
        token = int((weights.cumsum(0) <= mix(key ^ attempt) / 2**64 * weights.sum()).sum())
        weights *= weights > weights[token]
        if weights.sum() < nucleus:
            break
    return token
