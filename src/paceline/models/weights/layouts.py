"""Weights that safetensors checkpoints store in a special way, presented as ordinary tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.errors import PacelineError
from paceline.models.weights.tensors import (
    FLOAT_TYPES,
    Bytes,
    Floats,
    Indices,
    InFile,
    Storage,
    Tensor,
)

# Despite its name, `weight_scale_inv` multiplies too. `weight_scale` is compressed-tensors' name.
_FP8_SCALES = ("_scale_inv", "_scale")
# A GPU would round activations and its cache to FP8 with these. We keep more bits than that.
_ACTIVATION_SCALES = (".activation_scale", ".input_scale", ".q_scale", ".k_scale", ".v_scale")


def as_ordinary(stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Join each FP8 or MXFP4 tensor with its scales."""
    tensors = {name: t for name, t in stored.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, tensor in stored.items():
        whole = name.removesuffix("_blocks")
        if whole != name and f"{whole}_scales" in tensors:
            tensors[whole] = _mxfp4(whole, tensors.pop(name), tensors.pop(f"{whole}_scales"))
        elif tensor.dtype in ("F8_E4M3", "F8_E5M2") and len(tensor.shape) > 1:
            found = [name + suffix for suffix in _FP8_SCALES if name + suffix in tensors]
            scales = tensors.pop(found[0]) if found else None
            tensors[name] = Tensor(_Fp8(name, tensor, scales, _block_shape(config)), tensor.shape)
    return tensors


def transposed(name: str, tensor: Tensor) -> Tensor:
    """With its last two dimensions swapped."""
    if tensor.dtype not in FLOAT_TYPES or not isinstance(tensor.storage, InFile):
        raise PacelineError(f"{name} is quantized with its outputs last, which is not supported")
    *stack, height, width = tensor.shape
    return Tensor(_Transposed(tensor.storage, height, width), (*stack, width, height))


class _Transposed(Storage):
    def __init__(self, stored: InFile, height: int, width: int) -> None:
        self._stored, self._height, self._width = stored, height, width
        self._value = FLOAT_TYPES[stored.dtype]
        self.path, self.dtype = stored.path, stored.dtype
        self.row_bytes = height * self._value.itemsize

    def fetch(self, rows: Indices) -> Bytes:
        """Of each stored row, read only the stretch that holds the columns asked for."""
        result = np.empty((len(rows), self._height), self._value)
        matrices, columns = np.divmod(rows, self._width)
        for matrix in np.unique(matrices):
            wanted = columns[matrices == matrix]
            first, span, size = wanted.min(), int(np.ptp(wanted)) + 1, self._value.itemsize
            starts = (matrix * self._height + np.arange(self._height)) * self._width + first
            stretches = self._stored.runs(starts * size, span * size).view(self._value)
            result[matrices == matrix] = stretches[:, wanted - first].T
        return result.view(np.uint8)


def _mxfp4(name: str, blocks: Tensor, scales: Tensor) -> Tensor:
    if {blocks.dtype, scales.dtype} != {"U8"} or blocks.shape != (*scales.shape, 16):
        raise PacelineError(f"{name}_blocks and {name}_scales are not MXFP4")
    *outputs, count = scales.shape
    return Tensor(_Mxfp4(blocks.storage, scales.storage, count), (*outputs, 32 * count))


class _Mxfp4(Storage):
    """The checkpoint has values 2i and 2i + 1 in a byte; ggml has i and i + 16, after the scale."""

    def __init__(self, blocks: Storage, scales: Storage, count: int) -> None:
        self._blocks, self._scales, self._count = blocks, scales, count
        self.path, self.dtype, self.row_bytes = blocks.path, "MXFP4", 17 * count

    def fetch(self, rows: Indices) -> Bytes:
        each_block = np.add.outer(rows * self._count, np.arange(self._count)).reshape(-1)
        pairs = self._blocks.fetch(each_block)
        low, high = pairs[:, :8], pairs[:, 8:]
        result = np.empty((len(pairs), 17), np.uint8)
        result[:, 0] = self._scales.fetch(rows).reshape(-1)
        result[:, 1::2] = (low & 0x0F) | (high << 4)
        result[:, 2::2] = (low >> 4) | (high & 0xF0)
        return result.reshape(len(rows), self.row_bytes)


class _Fp8(Storage):
    """Each value times the scale of its tensor, its row or its block, as float32."""

    def __init__(self, name: str, codes: Tensor, scales: Tensor | None, block: list[int]) -> None:
        *stack, self._height, self._width = codes.shape
        self._codes, self._scales = codes.storage, scales
        self.path, self.dtype, self.row_bytes = codes.storage.path, "F32", 4 * self._width
        if scales is None:
            return
        # Dimensions that the scales leave out are the last ones: one scale serves all of them.
        shape = (*scales.shape, 1, 1, 1)[: len(codes.shape)]
        *scale_stack, down, across = shape
        self._grid = (-1, down, across)
        self._block = (_side(self._height, down, block[0]), _side(self._width, across, block[1]))
        fits = scale_stack in (stack, [1] * len(stack)) and np.prod(shape) == np.prod(scales.shape)
        if not (fits and all(self._block) and scales.dtype in (*FLOAT_TYPES, "F8_E8M0", "U8")):
            raise PacelineError(
                f"{name} has the shape {list(codes.shape)}, which its scales "
                f"({scales.dtype}, {list(scales.shape)}) do not fit"
            )

    def fetch(self, rows: Indices) -> Bytes:
        values = _FP8_VALUES[self._codes.dtype][self._codes.fetch(rows)]
        if self._scales is not None:
            grid = _read_scales(self._scales).reshape(self._grid)
            matrices, lines = np.divmod(rows, self._height)
            scales = grid[matrices % len(grid), lines // self._block[0]]
            with np.errstate(all="ignore"):  # runners look for NaN and infinity
                values *= scales.repeat(self._block[1], axis=1)[:, : self._width]
        return values.view(np.uint8)


def _read_scales(scales: Tensor) -> Floats:
    if scales.dtype in FLOAT_TYPES:
        return scales.read()
    return np.exp2(scales.stored_rows().astype(np.float32) - 127)  # only the exponent is stored


def _side(size: int, scales: int, configured: int) -> int:
    """How many rows or columns share a scale, or 0. Only the config tells if the last are fewer."""
    if configured and -(-size // configured) == scales:
        return configured
    return size // scales if scales and size % scales == 0 else 0


def _block_shape(config: Mapping[str, Any]) -> list[int]:
    match config.get("quantization_config"):
        case {"weight_block_size": [int(rows), int(columns)]}:
            return [rows, columns]
        case {"config_groups": dict(groups)}:
            for group in groups.values():
                match group:
                    case {"weights": {"block_structure": [int(rows), int(columns)]}}:
                        return [rows, columns]
    return [0, 0]


def _e4m3_values() -> Floats:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    sizes[-1] = np.nan  # the format has no infinity
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_FP8_VALUES: dict[str, Floats] = {
    "F8_E4M3": _e4m3_values(),
    # The upper half of a float16
    "F8_E5M2": (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32),
}
