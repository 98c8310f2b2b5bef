"""Gives a checkpoint's tensors the names that families use, which are those of a text model."""

import re
from collections.abc import Mapping

from paceline.models.description import ModelDescription, weights_in
from paceline.models.weights.tensors import Tensor

# Where multimodal checkpoints keep their text model, and its name when it stands alone.
_TEXT_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_BODY = re.compile(r"^(model|bert|roberta)\.")
_HEAD = re.compile(r"(classifier|cls|lm_head)\.|.*/")  # the last is a module's own folder
_OLDER_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def text_model(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of a multimodal checkpoint, only its text model: the towers are left out."""
    text = {
        alone + name.removeprefix(prefix): tensor
        for name, tensor in stored.items()
        for prefix, alone in _TEXT_PREFIXES.items()
        if name.startswith(prefix)
    }
    if not text:
        return dict(stored)
    return text | {name: tensor for name, tensor in stored.items() if name.startswith("lm_head.")}


def as_under_a_head(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For a model that pools. Its body's tensors have a prefix only if it was saved with a head,
    and a head that predicts tokens is left out."""
    tensors = {}
    for name, tensor in stored.items():
        for older, newer in _OLDER_NORMS.items():
            name = name.replace(older, newer)
        if not _HEAD.match(name):
            tensors["model." + _BODY.sub("", name)] = tensor
        elif not name.startswith("lm_head."):
            tensors[name] = tensor
    return tensors


def as_described(stored: Mapping[str, Tensor], description: ModelDescription) -> dict[str, Tensor]:
    """transformers saves a layer's experts stacked in two tensors or one by one, as it is told to.
    Where the family names them one by one, the stacks are taken apart."""
    named = {weight.name for weight in weights_in(description)}
    tensors: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        stacked = _STACKED_EXPERTS.fullmatch(name)
        if stacked and f"{stacked[1]}.0.down_proj.weight" in named and len(tensor.shape) == 3:
            tensors |= _unstacked(stacked[1], stacked[2].split("_"), tensor)
        elif name not in description.unused:
            tensors[name] = tensor
    return tensors


def _unstacked(prefix: str, matrices: list[str], stack: Tensor) -> dict[str, Tensor]:
    experts, rows, _ = stack.shape
    height = rows // len(matrices)
    return {
        f"{prefix}.{expert}.{matrix}_proj.weight": stack.part(range(first, first + height))
        for expert in range(experts)
        for place, matrix in enumerate(matrices)
        for first in [expert * rows + place * height]
    }
