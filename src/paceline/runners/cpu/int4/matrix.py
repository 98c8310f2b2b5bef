"""A matrix that is packed plainly at first, and then again to fit its inputs."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from paceline import _native
from paceline._native import GROUP_INPUTS, Format
from paceline.models import Tensor
from paceline.runners.cpu.matrices import Matrix
from paceline.runners.cpu.memory import Bytes

_MEASURED_ROWS = 512  # are enough to tell the size of each column
_PRIOR_ROWS = 16  # an expert that saw only a few rows counts as having seen this many even ones too
_FLOOR = 0.05  # of the mean square: an input that the text hardly used may matter to another text
# Without feedback, the least error has both at a quarter. But feedback cancels much of the error
# along the largest inputs, so these need less help from the scales.
_COLUMN_POWER, _INPUT_POWER = 0.25, 0.2


class Int4Matrix(Matrix):
    """Its input scales lie after its panels. Matrices with one operand use those of the first."""

    def __init__(
        self,
        parts: list[Tensor],
        formats: list[Format],
        alternate: bool,
        same_operand_as: "Int4Matrix | None",
    ) -> None:
        super().__init__(parts, formats, alternate)
        self.has_own_scales = same_operand_as is None
        self._followers: list[Int4Matrix] = []
        if same_operand_as:
            same_operand_as._followers.append(self)
        else:
            self.size += self.inputs * np.dtype(np.float32).itemsize

    def place(self, memory: Bytes) -> None:
        super().place(memory)
        for matrix in self._sharers():
            matrix.input_scales = self._own_scales()

    def begin_sampling(self, rows: int) -> None:
        """The plain packing is not rotated, so it has no scales."""
        samples = _native.InputSamples(self.inputs, rows)
        for matrix in self._sharers():
            matrix.samples, matrix.input_scales = samples, None

    def fit(self) -> Iterator[Callable[[], None]]:
        """Ends the sampling. The calls pack pieces of it and its sharers again, on any thread."""
        samples, scales = self.samples, self._own_scales()
        assert samples is not None
        ratios = self._column_squares() ** _COLUMN_POWER / _input_squares(samples) ** _INPUT_POWER
        scales[:] = ratios / GROUP_INPUTS  # a product of two rotated groups is that much too large
        feedback = _native.Feedback(samples, scales)
        for matrix in self._sharers():
            matrix.samples, matrix.input_scales = None, scales
            yield from matrix.pieces(matrix.stored, partial(_round, scales, feedback))

    def fillers(self, memory: Bytes) -> Iterator[Callable[[], None]]:
        return self.pieces(memory, partial(_round, None, None))

    def _sharers(self) -> list["Int4Matrix"]:
        return [self, *self._followers] if self.has_own_scales else []

    def _own_scales(self) -> NDArray[np.float32]:
        return self.stored.view(np.float32)[-self.inputs :]

    def _column_squares(self) -> NDArray[np.float64]:
        """Each row has scales of its own, so only its weights' relative sizes count."""
        parts = [part for matrix in self._sharers() for part in matrix.parts]
        step = max(1, sum(part.shape[0] for part in parts) // _MEASURED_ROWS)
        total = np.zeros(self.inputs)
        for part in parts:
            for row in np.square(part.read(slice(0, None, step))):
                total[: len(row)] += row / (row.sum() or 1)
        return _relative(total) + _FLOOR


def _input_squares(samples: _native.InputSamples) -> NDArray[np.float64]:
    trust = samples.seen / (samples.seen + _PRIOR_ROWS)
    return trust * _relative(np.array(samples.squares)) + (1 - trust) + _FLOOR


def _relative(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return values / float(values.mean() or 1)


def _round(
    scales: NDArray[np.float32] | None,
    feedback: _native.Feedback | None,
    tensor: Tensor,
    rows: slice,
    format: Format,
    panels: Bytes,
) -> bool:
    return _native.pack_rounded(tensor.read(rows), format, panels, scales, feedback)
