"""Turns a GGUF file's metadata into the keys of a config.json, as far as all families agree."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.errors import PacelineError
from paceline.models.families.llama import MAX_LAYERS
from paceline.models.gguf.contents import Contents
from paceline.models.gguf.header import Strings, shown
from paceline.models.gguf.vocabulary import MAX_VOCABULARY_TOKENS

_COMMON = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_ROPE = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
_YARN = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}
# These change the answer, unless they have the value here. One that a family leaves is refused.
_NEUTRAL: Mapping[str, object] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.temperature_scale": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "hidden_activation": "silu",
    "expert_count": 0,
    "expert_gating_func": 1,  # softmax
    "expert_weights_scale": 1,
    "num_loops": 1,
    "rope.scale_linear": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
_OTHER_MODELS = ("prism.hadamard.version", "tokenizer.ggml.normalizer.lowercase")
_MAX_FREQUENCIES = 2048


class Keys:
    """The metadata of the file's architecture, without that prefix. It notes what was read."""

    def __init__(self, contents: Contents, architecture: str) -> None:
        self.contents, self._prefix = contents, f"{architecture}."
        self._unread = dict(_NEUTRAL)
        self._unread_vectors = {name for name in contents.tensors if name.startswith("rope_")}
        self._origins: dict[str, str] = {}  # for each key of the config, the file's
        # A head that predicts further tokens is stored as more layers, which we leave unused.
        stored_layers = self.count("block_count", MAX_LAYERS)
        self.layers = stored_layers - self.count("nextn_predict_layers", stored_layers - 1, 0)
        share = self.count("embedding_length") // self.count("attention.head_count")
        self.head_dim = self.count("attention.key_length", default=0) or max(share, 1)

    def get(self, key: str) -> Any:
        """A plain value, or a list with one for each layer."""
        self._unread.pop(key, None)
        value = self.contents.metadata.get(self._prefix + key)
        if isinstance(value, Strings) or getattr(value, "size", 1) > MAX_LAYERS:
            raise self.error(key, "must be one value, or a number for each layer")
        return value.tolist() if isinstance(value, np.ndarray) else value

    def count(self, key: str, most: int = 2**31, default: int | None = None) -> int:
        value = self.contents.get(self._prefix + key, int, default)
        if not (least := 1 if default is None else 0) <= value <= most:
            raise self.error(key, f"must be from {least} to {most}, not {value}")
        return value

    def for_layers(self, key: str) -> list[Any]:
        value = self.get(key)
        if isinstance(value, list) and len(value) < self.layers:
            raise self.error(key, "must have a value for each layer")
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def renamed(self, **names: str) -> dict[str, Any]:
        """The values that the file has, under the config's keys."""
        self._origins |= {ours: self._prefix + theirs for ours, theirs in names.items()}
        values = {ours: self.get(theirs) for ours, theirs in names.items()}
        return {key: value for key, value in values.items() if value is not None}

    def has_tensor(self, layer: int, *names: str) -> bool:
        return any(f"blk.{layer}.{name}.weight" in self.contents.tensors for name in names)

    def vector(self, name: str) -> list[float] | None:
        """The values of a tensor that a checkpoint would have in its config."""
        if not (tensor := self.contents.tensors.get(name)):
            return None
        self._unread_vectors.discard(name)
        if tensor.dtype != "F32" or len(tensor.shape) > 1 or tensor.shape[0] > _MAX_FREQUENCIES:
            raise PacelineError(f"{name} must hold a float32 for each frequency")
        return [float(value) for value in self.contents.read(tensor)]

    def error(self, key: str, problem: str) -> PacelineError:
        return PacelineError(f"{self._prefix}{key} {problem}")

    def in_own_words(self, error: PacelineError) -> PacelineError:
        """A family's error, with the file's keys in place of the config's."""
        key = r"(rope_parameters\.(\w+_attention\.)?)?(\w+)"
        return PacelineError(re.sub(key, lambda m: self._origins.get(m[3], m[0]), str(error)))

    def refuse_the_rest(self) -> None:
        for key, neutral in list(self._unread.items()):
            if (value := self.get(key)) not in (None, neutral):
                raise self.error(key, f"is {shown(str(value))}, which is not supported")
        for name in self._unread_vectors:
            raise PacelineError(f"there is a tensor {shown(name)}, which is not supported")
        for key in _OTHER_MODELS:
            if self.contents.metadata.get(key, False) is not False:
                raise PacelineError(f"{key} is not supported")


def common_config(keys: Keys) -> dict[str, Any]:
    embedding = keys.contents.tensors.get("token_embd.weight")
    if not embedding:
        raise PacelineError("there are no weights, or token_embd.weight is missing")
    if embedding.shape[0] > MAX_VOCABULARY_TOKENS:
        raise PacelineError(f"token_embd.weight has more than {MAX_VOCABULARY_TOKENS:,} tokens")
    config = {key: _one_if_alike(value) for key, value in keys.renamed(**_COMMON).items()}
    for key in ("max_position_embeddings", "rms_norm_eps"):  # a family would assume one
        if key not in config:
            raise keys.error(_COMMON[key], "is missing")
    return {
        "num_hidden_layers": keys.layers,
        "head_dim": keys.head_dim,
        "num_key_value_heads": config.get("num_attention_heads"),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in keys.contents.tensors,
        "rope_parameters": _rope(keys),
    } | config


def _one_if_alike(value: Any) -> Any:
    """Some converters write a size once for each layer."""
    return value[0] if isinstance(value, list) and len({*value}) == 1 else value


def _rope(keys: Keys) -> dict[str, Any]:
    rope = {"rope_theta": 10_000.0} | keys.renamed(**_ROPE)
    kind = keys.get("rope.scaling.type") or ("linear" if rope.get("factor") else "none")
    is_in_tensors = kind == "longrope" and "rope_factors_short.weight" in keys.contents.tensors
    if kind not in ("none", "linear", "yarn") and not is_in_tensors:
        raise keys.error("rope.scaling.type", f"is {shown(str(kind))}, which is not supported")
    if kind == "yarn":
        return rope | keys.renamed(**_YARN) | {"rope_type": kind}
    return rope | {"rope_type": kind} if kind == "linear" else {"rope_theta": rope["rope_theta"]}
