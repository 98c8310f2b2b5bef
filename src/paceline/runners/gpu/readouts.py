"""The output layer, and what each row asks of its logits.

Everything is queued first and read after one wait, however many rows there are.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn.functional import linear

from paceline.records import Logprobs, Row, StepResult
from paceline.runners.gpu.device import Device
from paceline.runners.gpu.draws import DrawWriter
from paceline.runners.gpu.inputs import are_below, require
from paceline.runners.gpu.sampling import sample

Finish = Callable[[StepResult], None]
"""Enters what was queued in the result. Call it once the device has been waited for."""

_READOUTS_AT_ONCE = 256  # bounds the memory for logits
_NOT_NUMBERS = "the model's logits are not finite numbers, or a mask allows no token"


class Readouts:
    def __init__(self, output: torch.Tensor, device: Device, seats: int) -> None:
        self._output, self._device = output, device
        self._draws = DrawWriter(len(output), seats)

    def queue(self, hidden: torch.Tensor, rows: list[Row]) -> list[Finish]:
        """`hidden` has the rows' tokens one after another."""
        drawing: list[tuple[int, Row]] = []
        scoring: list[tuple[int, Row, int]] = []
        first = 0
        for row in rows:
            if row.prompt_logprobs is not None:
                end = min(row.start + row.count + 1, row.prompt_tokens)
                following = row.tokens[row.start + 1 : end]
                scoring += [(first + i, row, token) for i, token in enumerate(following)]
            first += row.count
            if row.readout is not None:
                drawing.append((first - 1, row))
        size = _READOUTS_AT_ONCE
        return [
            *(self._draw(hidden, drawing[at : at + size]) for at in range(0, len(drawing), size)),
            *(self._score(hidden, scoring[at : at + size]) for at in range(0, len(scoring), size)),
        ]

    def _draw(self, hidden: torch.Tensor, drawing: list[tuple[int, Row]]) -> Finish:
        device, rows = self._device, [row for _, row in drawing]
        logits = self._logits(hidden, [index for index, _ in drawing])
        picked = sample(logits, device.upload(self._draws.write(rows)))
        tokens = device.download(picked)
        asking = {
            at: draw
            for at, row in enumerate(rows)
            if (draw := row.readout) and (draw.logprobs is not None or draw.labels)
        }
        logprobs: Callable[[], list[Logprobs]] = list
        if asking:
            places = device.upload_indices(list(asking))
            logprobs = self._logprobs(
                logits.index_select(0, places),
                picked.index_select(0, places).clamp(min=0).long(),
                [draw.logprobs or 0 for draw in asking.values()],
                [draw.labels for draw in asking.values()],
            )

        def finish(result: StepResult) -> None:
            values = tokens.tolist()
            if min(values) < 0:
                raise RuntimeError(_NOT_NUMBERS)
            ids = [row.sequence_id for row in rows]
            result.tokens |= {id: [token] for id, token in zip(ids, values, strict=True)}
            result.logprobs |= {
                ids[at]: [read] for at, read in zip(asking, logprobs(), strict=True)
            }

        return finish

    def _score(self, hidden: torch.Tensor, scoring: list[tuple[int, Row, int]]) -> Finish:
        following = [token for _, _, token in scoring]
        require(are_below(len(self._output), following), "a token is outside the vocabulary")
        logprobs = self._logprobs(
            self._logits(hidden, [index for index, _, _ in scoring]),
            self._device.upload_indices(following),
            [row.prompt_logprobs or 0 for _, row, _ in scoring],
            [()] * len(scoring),
        )

        def finish(result: StepResult) -> None:
            for (_, row, _), scored in zip(scoring, logprobs(), strict=True):
                result.prompt_logprobs[row.sequence_id].append(scored)

        return finish

    def _logits(self, hidden: torch.Tensor, indices: list[int]) -> torch.Tensor:
        """The output layer is the largest matrix, so only tokens to be read go through it."""
        return linear(hidden.index_select(0, self._device.upload_indices(indices)), self._output)

    def _logprobs(
        self,
        logits: torch.Tensor,
        chosen: torch.Tensor,
        top_counts: list[int],
        labels: Sequence[tuple[int, ...]],
    ) -> Callable[[], list[Logprobs]]:
        """Every row gets as many alternatives and labels as any asks for, and drops the surplus."""
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        named = chosen[:, None]
        if width := max(map(len, labels)):
            padded = [token for own in labels for token in (*own, *[0] * (width - len(own)))]
            named = torch.cat([named, self._device.upload_indices(padded).view(-1, width)], 1)
        top = logprobs.topk(min(max(1, *top_counts), len(self._output)))
        copies = [self._device.download(t) for t in (logprobs.gather(1, named), *top)]
        return partial(_read_logprobs, copies, top_counts, labels)


def _read_logprobs(
    copies: list[torch.Tensor], top_counts: list[int], labels: Sequence[tuple[int, ...]]
) -> list[Logprobs]:
    read = []
    columns = zip(*(copy.tolist() for copy in copies), top_counts, labels, strict=True)
    for (chosen, *of_labels), top_logprobs, top_tokens, top_count, own_labels in columns:
        if math.isnan(chosen):
            raise RuntimeError(_NOT_NUMBERS)
        # In bfloat16 logits often tie, and then the lower token goes first, as in a greedy pick.
        top = sorted(zip(top_tokens, top_logprobs, strict=True), key=lambda t: (-t[1], t[0]))
        read.append(Logprobs(chosen, tuple(top[:top_count]), tuple(of_labels[: len(own_labels)])))
    return read
