"""Chooses the format (kernels/formats.h) in which each tensor of a checkpoint is packed."""

from paceline._native import Format
from paceline.config import Quantization
from paceline.models.weights.tensors import FLOAT_TYPES

# The quantized types that have a format of the same name, which keeps their codes and scales.
EXACT_TYPES = frozenset(
    {"Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4"}
)
# What int4 may be made from. Rounding anything coarser again would add one error to another.
INT4_SOURCE_TYPES = frozenset({*FLOAT_TYPES, "Q8_0"})


def becomes_int4(dtypes: list[str], quantization: Quantization) -> bool:
    return quantization == "int4" and INT4_SOURCE_TYPES.issuperset(dtypes)


def matrix_formats(dtypes: list[str], quantization: Quantization) -> list[Format]:
    """A format for each part of a fused matrix that does not become int4."""
    if quantization == "none":
        return [Format.BFLOAT16 if set(dtypes) == {"BF16"} else Format.FLOAT32] * len(dtypes)
    if EXACT_TYPES.isdisjoint(dtypes):
        return [Format.INT8] * len(dtypes)
    # The parts share one operand, which int8 would rotate. Q8_0 is as fine, and does not.
    return [Format[dtype if dtype in EXACT_TYPES else "Q8_0"] for dtype in dtypes]


def table_format(dtype: str, quantization: Quantization) -> Format | None:
    """The format of an embedding's rows, or None if they are floats."""
    if becomes_int4([dtype], quantization):
        return Format.INT5
    if dtype in EXACT_TYPES:
        return Format[dtype]
    return None if dtype in FLOAT_TYPES or quantization == "none" else Format.Q8_0
