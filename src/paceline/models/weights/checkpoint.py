"""Finds each weight of a description in the model's files, and checks its shape."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline.errors import PacelineError
from paceline.models.description import ModelDescription, Weight, weights_in
from paceline.models.files import names_of
from paceline.models.weights.layouts import as_ordinary, transposed
from paceline.models.weights.names import as_described, as_under_a_head, text_model
from paceline.models.weights.safetensors import read_tensors
from paceline.models.weights.tensors import FLOAT_TYPES, Tensor

Checkpoint = Mapping[Weight, Tensor]
"""An embedding and an output layer that are stored once give the very same tensor."""


def open_checkpoint(
    paths: list[Path], config: Mapping[str, Any], description: ModelDescription, model: str
) -> Checkpoint:
    """Read the headers of the weights' files, and none of their values."""
    stored = {
        file.removesuffix(path.name) + name: tensor
        for path, file in zip(paths, names_of(paths), strict=True)
        for name, tensor in read_tensors(path).items()
    }
    try:
        stored = as_under_a_head(text_model(stored)) if description.pooling else text_model(stored)
        stored = as_described(as_ordinary(stored, config), description)
        if description.tied_output:
            _share(stored, description.embedding.name, description.output.name)
        checkpoint = {weight: _find(weight, stored) for weight in weights_in(description)}
        _refuse_the_rest(stored, {weight.name for weight in checkpoint})
    except PacelineError as error:
        raise PacelineError(f"cannot run {model}: {error}; use the model as published") from None
    return checkpoint


def with_stored_types(description: ModelDescription, checkpoint: Checkpoint) -> ModelDescription:
    return replace(description, stored_types={w: tensor.dtype for w, tensor in checkpoint.items()})


def quantized_types(description: ModelDescription) -> list[str]:
    """The types of the weights that are stored in blocks, the commonest first."""
    counts: Counter[str] = Counter()
    for weight, dtype in description.stored_types.items():
        if dtype not in FLOAT_TYPES:
            counts[dtype] += math.prod(weight.shape)
    return [dtype for dtype, _ in counts.most_common()]


def _share(stored: dict[str, Tensor], *names: str) -> None:
    """Tied tensors may be stored under either name, or both."""
    if found := [stored[name] for name in names if name in stored]:
        for name in names:
            stored.setdefault(name, found[0])


def _find(weight: Weight, stored: Mapping[str, Tensor]) -> Tensor:
    name, tensor = weight.name, stored.get(weight.name)
    if tensor is None:
        raise PacelineError(f"its weights lack {name}")
    if tensor.dtype not in (*FLOAT_TYPES, "MXFP4"):
        raise PacelineError(
            f"{name} is {tensor.dtype}, and only BF16, F16, F32, FP8 and MXFP4 are supported"
        )
    if tensor.shape != weight.stored_shape:
        raise PacelineError(
            f"{name} has the shape {list(tensor.shape)}, "
            f"but config.json implies {list(weight.stored_shape)}"
        )
    if weight.transposed:
        tensor = transposed(name, tensor)
    return tensor if weight.rows is None else tensor.part(weight.rows)


def _refuse_the_rest(stored: Mapping[str, Tensor], used: set[str]) -> None:
    """A bias or a layer left over means that we would compute some other model."""
    for name in stored:
        # Old checkpoints store the rotary frequencies, which transformers recomputes too.
        matters = name.startswith(("model.", "lm_head.")) and not name.endswith(".inv_freq")
        if matters and name not in used:
            raise PacelineError(f"its weights hold {name}, for which config.json has no place")
