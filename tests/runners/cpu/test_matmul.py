"""Products on their own, with inputs chosen to overflow the 16-bit sums if anything can."""

from types import SimpleNamespace

import numpy as np
import pytest

from paceline import _native
from paceline._native import Format

pytestmark = pytest.mark.parametrize("instruction_set", _native.instruction_sets())

HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) / 8


def product(weights, rows, format, instruction_set):
    outputs, inputs = weights.shape
    panels = np.empty((outputs // 16, _native.panel_bytes(format, inputs)), np.uint8)
    assert _native.pack(weights.astype(np.float32), format, panels)
    result = np.empty((len(rows), outputs), np.float32)
    matrix = SimpleNamespace(
        format=format,
        inputs=inputs,
        panels=len(panels),
        stored=panels.reshape(-1),
        places=None,
        input_scales=None,
        samples=None,
    )
    _native.multiply(matrix, rows.astype(np.float32), result, instruction_set)
    return result


@pytest.mark.parametrize(("format", "error"), [(Format.FLOAT32, 1e-6), (Format.INT8, 0.015)])
def test_every_number_of_rows(instruction_set, format, error):
    rng = np.random.default_rng(0)
    weights, rows = rng.normal(size=(48, 192)), rng.normal(size=(19, 192))
    rows[:, 5] *= 100  # the kind of outlier that real activations have
    whole, exact = product(weights, rows, format, instruction_set), rows @ weights.T
    assert np.linalg.norm(whole - exact) < error * np.linalg.norm(exact)
    for count in range(1, 19):
        assert (product(weights, rows[:count], format, instruction_set) == whole[:count]).all()


def test_parallel_rows_do_not_overflow(instruction_set):
    """A row times itself is the case in which Cauchy-Schwarz leaves no slack."""
    rng = np.random.default_rng(1)
    spans = [np.arange(64) < size for size in (1, 2, 3, 4, 8, 32, 64)]
    rotated = np.array(
        [span * signs for span in spans for signs in (1, -1, rng.choice([-1, 1], 64))]
        + list(rng.normal(size=(107, 64)))
    )
    rows = rotated @ HADAMARD  # the kernels' own rotation turns these back
    lengths = np.linalg.norm(rows, axis=1)
    error = product(rows, rows, Format.INT8, instruction_set) - rows @ rows.T
    assert (abs(error) < 0.03 * np.outer(lengths, lengths)).all()


def test_zeros_give_zeros(instruction_set):
    ones, zeros = np.ones((16, 64)), np.zeros((16, 64))
    assert not product(ones, zeros, Format.INT8, instruction_set).any()
    assert not product(zeros, ones, Format.INT8, instruction_set).any()
