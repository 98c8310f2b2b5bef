"""For each of llama.cpp's architectures, the family that runs it and what the converter changed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.errors import PacelineError
from paceline.models import families
from paceline.models.description import ModelDescription
from paceline.models.gguf.contents import Contents
from paceline.models.gguf.keys import Keys, common_config
from paceline.models.weights.tensors import Floats

Values = dict[str, Any]
"""Of a config.json."""

Undo = Callable[[Floats], Floats]
"""From a vector as the file has it, the checkpoint's."""


@dataclass(frozen=True, slots=True)
class Architecture:
    model_type: str
    config: Callable[[Keys, Values], Values]  # from the common keys, those that differ
    names: Mapping[str, str] = field(default_factory=dict)  # of tensors, where they are unusual
    pairs_neighbours: bool = False  # rope turns values 2i and 2i + 1, so Q and K were reordered
    undo: Mapping[str, Undo] = field(default_factory=dict)  # by a pattern of the file's names


def _plain(keys: Keys, config: Values) -> Values:
    return {}


def _llama(keys: Keys, config: Values) -> Values:
    """Mistral is stored as Llama. Llama 3's scaling became a divisor for each frequency, which is
    LongRoPE without its sharper attention."""
    if not (divisors := keys.vector("rope_freqs.weight")):
        return {}
    if "rope_type" in config["rope_parameters"]:
        raise keys.error("rope.scaling.type", "is not supported together with rope_freqs.weight")
    scaling = {"rope_type": "longrope", "short_factor": divisors, "attention_factor": 1}
    return {"rope_parameters": config["rope_parameters"] | scaling}


def _mistral3(keys: Keys, config: Values) -> Values:
    rope = config["rope_parameters"]
    if rope.get("rope_type") == "yarn":
        rope |= keys.renamed(llama_4_scaling_beta="attention.temperature_scale")
        if all_dim := keys.get("rope.scaling.yarn_log_multiplier"):
            rope |= {"mscale": 1, "mscale_all_dim": all_dim}
    return _llama(keys, config)


def _smollm3(keys: Keys, config: Values) -> Values:
    return _llama(keys, config) | keys.renamed(no_rope_layers="attention.rope_pattern")


def _granite(keys: Keys, config: Values) -> Values:
    if keys.get("rope.scaling.finetuned") is False:  # how its converter says that there is no rope
        raise keys.error("rope.scaling.finetuned", "is false, which is not supported")
    return _llama(keys, config) | keys.renamed(
        embedding_multiplier="embedding_scale",
        attention_multiplier="attention.scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )


def _experts(keys: Keys) -> Values:
    return keys.renamed(num_local_experts="expert_count", num_experts_per_tok="expert_used_count")


def _granitemoe(keys: Keys, config: Values) -> Values:
    return _granite(keys, config) | _experts(keys)


def _qwen3_moe(keys: Keys, config: Values) -> Values:
    """llama.cpp renormalises the chosen experts' weights whatever the checkpoint said."""
    sizes = keys.renamed(moe_intermediate_size="expert_feed_forward_length")
    return _experts(keys) | sizes | {"norm_topk_prob": True}


def _phi3(keys: Keys, config: Values) -> Values:
    rope = config["rope_parameters"] | _partial_rope(keys)
    if short := keys.vector("rope_factors_short.weight"):
        long = keys.vector("rope_factors_long.weight")
        rope |= {"rope_type": "longrope", "short_factor": short, "long_factor": long}
        rope |= keys.renamed(attention_factor="rope.scaling.attn_factor")
    return {
        **keys.renamed(original_max_position_embeddings="rope.scaling.original_context_length"),
        "sliding_window": keys.get("attention.sliding_window") or None,
        "rope_parameters": rope,
    }


def _partial_rope(keys: Keys) -> Values:
    turned = keys.count("rope.dimension_count", keys.head_dim, default=keys.head_dim)
    # Half a value more, so that the family's rounding down gives this very number.
    return {"partial_rotary_factor": (turned + 0.5) / keys.head_dim}


def _qwen3_5(keys: Keys, config: Values) -> Values:
    """The converter put the value heads in another order, in the output's columns too. Those
    cannot be moved once they are quantized, so the block takes that order."""
    linear = [keys.has_tensor(index, "ssm_out") for index in range(keys.layers)]
    return keys.renamed(
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
    ) | {
        "linear_value_head_dim": keys.count("ssm.inner_size") // keys.count("ssm.time_step_rank"),
        "linear_value_heads_tiled": True,
        "layer_types": ["linear_attention" if each else "full_attention" for each in linear],
        "rope_parameters": config["rope_parameters"] | _partial_rope(keys),
    }


def _qwen3_5_moe(keys: Keys, config: Values) -> Values:
    sizes = keys.renamed(
        moe_intermediate_size="expert_feed_forward_length",
        shared_expert_intermediate_size="expert_shared_feed_forward_length",
    )
    return _qwen3_5(keys, config) | _experts(keys) | sizes


def _windows(keys: Keys, usual_period: int) -> Values:
    """The pattern is a flag for each layer, or the period at whose end a layer is a full one."""
    key, window = "attention.sliding_window_pattern", keys.get("attention.sliding_window")
    if isinstance(keys.get(key), list):
        slides = keys.for_layers(key)
    else:
        period = keys.count(key, default=usual_period)
        slides = [not period or (index + 1) % period for index in range(keys.layers)]
    kinds = ["sliding_attention" if each and window else "full_attention" for each in slides]
    return keys.renamed(sliding_window="attention.sliding_window") | {"layer_types": kinds}


def _gemma(keys: Keys, full_rope: Values) -> Values:
    sliding_rope = {"rope_theta": keys.get("rope.freq_base_swa") or 10_000.0}
    return {
        **_windows(keys, usual_period=6),
        **keys.renamed(final_logit_softcapping="final_logit_softcapping"),
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": sliding_rope},
    }


def _gemma3(keys: Keys, config: Values) -> Values:
    """The file lacks the attention's scale. Only the 27B model, with 62 layers, has its own."""
    share = keys.count("embedding_length") / keys.count("attention.head_count")
    scalar = {"query_pre_attn_scalar": share if keys.layers == 62 else keys.head_dim}
    return _gemma(keys, config["rope_parameters"]) | scalar


def _gemma4(keys: Keys, config: Values) -> Values:
    """In the full layers, the frequencies that do not turn were given a huge divisor."""
    divisors = keys.vector("rope_freqs.weight") or [1]
    turned = divisors.count(1)
    if not all(divisor > 1e20 for divisor in divisors[turned:]):
        raise PacelineError("rope_freqs.weight scales frequencies, which is not supported")
    share = {"rope_type": "proportional", "partial_rotary_factor": (turned + 0.5) / len(divisors)}
    values = _gemma(keys, config["rope_parameters"] | share)
    sliding_dim, kinds = keys.count("attention.key_length_swa"), values["layer_types"]
    kv_heads = keys.for_layers("attention.head_count_kv")
    widths = keys.for_layers("feed_forward_length")
    first_full = kinds.index("full_attention") if "full_attention" in kinds else 0
    return values | {
        **keys.renamed(
            num_kv_shared_layers="attention.shared_kv_layers",
            num_experts="expert_count",
            top_k_experts="expert_used_count",
            moe_intermediate_size="expert_feed_forward_length",
        ),
        "enable_moe_block": bool(keys.get("expert_count")),
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": config["vocab_size"],
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "attention_k_eq_v": not keys.has_tensor(first_full, "attn_v", "attn_qkv"),
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {
                "head_dim": keys.head_dim if kind == "full_attention" else sliding_dim,
                "num_key_value_heads": kv_heads[index],
            }
            for index, kind in enumerate(kinds)
        },
    }


def _gpt_oss(keys: Keys, config: Values) -> Values:
    rope = config["rope_parameters"]
    if rope.get("rope_type") == "yarn":
        rope.setdefault("truncate", False)  # as the checkpoint says, and older files do not
    sizes = keys.renamed(intermediate_size="expert_feed_forward_length")
    return _windows(keys, usual_period=2) | _experts(keys) | sizes


def _lfm2(keys: Keys, config: Values) -> Values:
    """A convolution is a layer with no heads for keys and values."""
    kv_heads = keys.for_layers("attention.head_count_kv")
    return keys.renamed(
        norm_eps="attention.layer_norm_rms_epsilon", conv_L_cache="shortconv.l_cache"
    ) | {
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "num_key_value_heads": next(filter(None, kv_heads), None),
        "block_auto_adjust_ff_dim": False,
    }


def _less_one(norm: Floats) -> Floats:
    return norm - 1


def _log_of_negated(rates: Floats) -> Floats:
    # A rate so small that it was rounded to 0 has no logarithm, and any tiny one does as well.
    return np.log(np.where(rates == 0, np.finfo(np.float32).tiny, -rates))


_NORM_AFTER = {"post_attention_layernorm": "post_attention_norm"}
_QWEN3_5_UNDO = {r"(?<!ssm)_norm\.weight": _less_one, "ssm_a$": _log_of_negated}

ARCHITECTURES: Mapping[str, Architecture] = {
    "gemma3": Architecture("gemma3_text", _gemma3, _NORM_AFTER, undo={"_norm": _less_one}),
    "gemma4": Architecture("gemma4_text", _gemma4, _NORM_AFTER),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, _NORM_AFTER),
    "granite": Architecture("granite", _granite, pairs_neighbours=True),
    "granitemoe": Architecture("granitemoe", _granitemoe, pairs_neighbours=True),
    "lfm2": Architecture("lfm2", _lfm2),
    "llama": Architecture("llama", _llama, pairs_neighbours=True),
    "mistral3": Architecture("ministral3", _mistral3, pairs_neighbours=True),
    "phi3": Architecture("phi3", _phi3),
    "qwen2": Architecture("qwen2", _plain),
    "qwen3": Architecture("qwen3", _plain),
    "qwen35": Architecture("qwen3_5_text", _qwen3_5, _NORM_AFTER, undo=_QWEN3_5_UNDO),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen3_5_moe, _NORM_AFTER, undo=_QWEN3_5_UNDO),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "smollm3": Architecture("smollm3", _smollm3, pairs_neighbours=True),
}
"""By `general.architecture`."""


def describe(contents: Contents) -> tuple[Architecture, ModelDescription]:
    if (kind := contents.get("general.type", str, "model")) in ("mmproj", "adapter", "imatrix"):
        raise PacelineError(f"it is an {kind} file, which goes beside a model; give the model's")
    if any(key.endswith(".pooling_type") and value for key, value in contents.metadata.items()):
        raise PacelineError("it embeds or reranks; give such a model's safetensors, and no GGUF")
    name = contents.one_of("general.architecture", tuple(ARCHITECTURES))
    architecture, keys = ARCHITECTURES[name], Keys(contents, name)
    config = common_config(keys)
    config |= architecture.config(keys, config) | {"model_type": architecture.model_type}
    keys.refuse_the_rest()
    try:
        description = families.describe(config)
    except PacelineError as error:
        raise keys.in_own_words(error) from None
    _check_rope(keys, description)
    return architecture, description


def _check_rope(keys: Keys, description: ModelDescription) -> None:
    """Unlike the other sizes, a wrong one here would show in no tensor's shape."""
    turned = {2 * len(mixer.rope.frequencies) for mixer in description.attentions if mixer.rope}
    if turned and (given := keys.count("rope.dimension_count", default=0)) not in (0, *turned):
        raise keys.error("rope.dimension_count", f"is {given}, and only {max(turned)} is supported")
