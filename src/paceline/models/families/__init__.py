"""Each family maps its config and tensor names to building blocks. No runner knows one by name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from paceline.models.config import Config
from paceline.models.description import ModelDescription, Pooling
from paceline.models.families import (
    bert,
    gemma3,
    gemma4,
    gemma4_unified,
    gpt_oss,
    granite,
    granitemoe,
    lfm2,
    llama,
    ministral3,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
    xlm_roberta,
)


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
    "gemma3_text": gemma3,
    "gemma4_text": gemma4,
    "gemma4_unified_text": gemma4_unified,
    "gpt_oss": gpt_oss,
    "granite": granite,
    "granitemoe": granitemoe,
    "lfm2": lfm2,
    "llama": llama,
    "ministral3": ministral3,
    "mistral": mistral,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "smollm3": smollm3,
}
"""The decoders, by the config's `model_type`."""

ENCODERS: Mapping[str, Family] = {"bert": bert, "roberta": xlm_roberta, "xlm-roberta": xlm_roberta}

# Multimodal models, by `model_type`: transformers' class, and the families that their `text_config`
# may name, of which the first is the default. Only that text model is run.
MULTIMODAL: Mapping[str, tuple[str, tuple[str, ...]]] = {
    "gemma3": ("Gemma3ForConditionalGeneration", ("gemma3_text",)),
    "gemma4": ("Gemma4ForConditionalGeneration", ("gemma4_text",)),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", ("gemma4_unified_text",)),
    "mistral3": ("Mistral3ForConditionalGeneration", ("mistral", "ministral3")),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",)),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",)),
}

# Keys that change the arithmetic, with the values that the blocks compute. Any other value would
# give fluent nonsense, so it is refused. A family that follows one has it among its DEFAULTS.
_SUPPORTED: Mapping[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "per_layer_config": ({},),
}


def describe(values: Mapping[str, Any], pools: bool = False) -> ModelDescription:
    """With `pools`, a decoder is described as one that embeds, and so has no output layer."""
    config = Config(values)
    _check_quantization(config)
    model_type = config.one_of("model_type", tuple(sorted({*FAMILIES, *MULTIMODAL, *ENCODERS})))
    if (pools or model_type in ENCODERS) and "auto_map" in config:
        raise config.error("auto_map", "names code of the model's own, which is never run")
    if pools and config.architecture().endswith("Model"):
        config = config.replaced(architectures=None)
    if model_type in MULTIMODAL:
        model_type, config = _text_model(config, *MULTIMODAL[model_type])
    family = ENCODERS.get(model_type) or FAMILIES[model_type]
    config = config.with_defaults(family.DEFAULTS)
    architectures = tuple([name] for name in family.ARCHITECTURES)
    supported = {key: value for key, value in _SUPPORTED.items() if key not in family.DEFAULTS}
    config.refuse_other_than({"architectures": architectures, **supported})
    model = replace(family.describe(config), family=model_type)
    if model.pooling or not pools:
        return model
    return replace(
        model, pooling=Pooling("embed", "lasttoken"), output=model.embedding, tied_output=True
    )


def _text_model(config: Config, architecture: str, families: tuple[str, ...]) -> tuple[str, Config]:
    config.refuse_other_than({"architectures": ([architecture],)})
    text = config.section("text_config")
    if text.is_empty():
        raise config.error("text_config", "is missing")
    _check_quantization(text)
    text = text.replaced(architectures=None)
    if config.flag("tie_word_embeddings"):  # published files have it in either place
        text = text.replaced(tie_word_embeddings=True)
    return text.one_of("model_type", families, default=families[0]), text


def _check_quantization(config: Config) -> None:
    """A tensor in any type that compressed-tensors has besides FP8 is refused when it is met."""
    config.refuse_other_than({"quantization": (None,)})  # as MLX writes it
    if "quantization_config" in config:
        quantization = config.section("quantization_config")
        quantization.one_of("quant_method", ("fp8", "mxfp4", "compressed-tensors"))
        quantization.refuse_other_than(
            {"format": ("float-quantized", "naive-quantized"), "transform_config": ({},)}
        )
