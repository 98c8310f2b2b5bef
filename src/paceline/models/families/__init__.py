"""Each family maps its config and tensor names to building blocks. No runner knows one by name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from paceline.errors import PacelineError
from paceline.models.config import Config
from paceline.models.description import ModelDescription
from paceline.models.families import (
    granite,
    granitemoe,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)
from paceline.models.files import read_json


class Family(Protocol):
    """What a file in this folder defines."""

    @property
    def ARCHITECTURES(self) -> tuple[str, ...]:
        """The classes of transformers that it computes."""

    @property
    def DEFAULTS(self) -> Mapping[str, object]:
        """What transformers assumes for a key that config.json leaves out."""

    def describe(self, config: Config) -> ModelDescription: ...


FAMILIES: Mapping[str, Family] = {
    "granite": granite,
    "granitemoe": granitemoe,
    "llama": llama,
    "mistral": mistral,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "smollm3": smollm3,
}
"""By the config's `model_type`."""

# Keys that change the arithmetic, with the values that the blocks compute. Any other value would
# give fluent nonsense, so it is refused.
_SUPPORTED: Mapping[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "per_layer_config": ({},),
    "quantization_config": (None,),
    "quantization": (None,),  # as MLX writes it
}


def read_description(path: Path, model: str) -> ModelDescription:
    """Describe the model whose config is at `path`, or say which key stands in the way."""
    values = read_json(path)
    try:
        return describe(values)
    except PacelineError as error:
        raise PacelineError(f"cannot run {model}: in {path.name}, {error}") from None


def describe(values: Mapping[str, Any]) -> ModelDescription:
    family = FAMILIES[Config(values).one_of("model_type", tuple(FAMILIES))]
    config = Config({**family.DEFAULTS, **values})
    architectures = tuple([name] for name in family.ARCHITECTURES)
    config.refuse_other_than({"architectures": architectures, **_SUPPORTED})
    return family.describe(config)
