"""Turns the weights that blocks name into matrices, tables and vectors."""

import numpy as np
from numpy.typing import NDArray

from paceline._native import PANEL_OUTPUTS, Format
from paceline.config import Quantization
from paceline.models import Checkpoint, ModelDescription, Tensor
from paceline.models.description import Weight
from paceline.runners.cpu.formats import becomes_int4, matrix_formats, table_format
from paceline.runners.cpu.int4.allocation import narrow_weights
from paceline.runners.cpu.int4.matrix import Int4Matrix
from paceline.runners.cpu.matrices import FloatTable, Matrix

Vector = NDArray[np.float32]
Embedding = Matrix | FloatTable


class Packer:
    """It lists what needs a place in memory, in the order in which it is made."""

    def __init__(
        self, description: ModelDescription, checkpoint: Checkpoint, quantization: Quantization
    ) -> None:
        self._checkpoint, self._quantization = checkpoint, quantization
        self._narrow = narrow_weights(description) if quantization == "int4" else frozenset()
        self.matrices: list[Matrix] = []
        self.tables: list[Embedding] = []

    def matrix(
        self,
        *parts: Weight,
        alternate: bool = False,
        exact: bool = False,
        same_operand_as: Matrix | None = None,
    ) -> Matrix:
        tensors = [self._checkpoint[part] for part in parts]
        dtypes = [tensor.dtype for tensor in tensors]
        quantization = "none" if exact else self._quantization
        if becomes_int4(dtypes, quantization):
            formats = [Format.INT4 if part in self._narrow else Format.INT5 for part in parts]
            assert same_operand_as is None or isinstance(same_operand_as, Int4Matrix)
            matrix: Matrix = Int4Matrix(tensors, formats, alternate, same_operand_as)
        else:
            matrix = Matrix(tensors, matrix_formats(dtypes, quantization), alternate)
        self.matrices.append(matrix)
        return matrix

    def embedding(self, weight: Weight) -> Embedding:
        tensor = self._checkpoint[weight]
        format = table_format(tensor.dtype, self._quantization)
        self.tables.append(FloatTable(tensor) if format is None else Matrix([tensor], [format]))
        return self.tables[-1]

    def embedding_and_output(self, embedding: Weight, output: Weight) -> tuple[Embedding, Matrix]:
        """Tied weights are held once, unless there are floats to look up exactly."""
        tensor, quantization = self._checkpoint[embedding], self._quantization
        format = table_format(tensor.dtype, quantization)
        if tensor is not self._checkpoint[output] or format is None or quantization == "none":
            return self.embedding(embedding), self.matrix(output)
        if becomes_int4([tensor.dtype], quantization):
            self.matrix(output)
        else:
            self.matrices.append(Matrix([tensor], [format]))
        return self.matrices[-1], self.matrices[-1]

    def vector(self, *parts: Weight) -> Vector:
        return np.concatenate([_vector(self._checkpoint[part]) for part in parts])


def _vector(tensor: Tensor) -> Vector:
    values = tensor.read().T.ravel()  # a convolution's weights become [tap][channel]
    if not np.isfinite(values).all():
        raise tensor.not_numbers()
    return np.pad(values, (0, -len(values) % PANEL_OUTPUTS))
