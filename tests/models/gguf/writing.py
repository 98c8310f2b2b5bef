"""Writes a tiny checkpoint as a GGUF file, with the changes that llama.cpp's converter makes.

`python -m tests.models.gguf.with_llama_cpp` checks the reader against that converter itself.
"""

import json
import re
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from safetensors.torch import load_file

from tests.models.tiny_families import FAMILIES, LINEAR, SLIDING

ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
    "mistral": "llama",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
}
# The tiny families differ from the published ones in some ways that a GGUF file cannot say.
AS_PUBLISHED = {name: {} for name in FAMILIES} | {
    "mistral": {"sliding_window": None},
    "qwen3": {"use_sliding_window": False},
    "qwen3_moe": {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    "gemma3": {"query_pre_attn_scalar": 22},
    "gpt_oss": {"swiglu_limit": 7.0},
}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.rope_pattern": "no_rope_layers",
    "attention.temperature_scale": "llama_4_scaling_beta",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_truncate": "truncate",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


@dataclass
class File:
    """A test may change either before it writes the file."""

    metadata: dict
    tensors: dict

    def write(self, path, kinds=lambda name: "F32", tensors_per_part=0):
        """`kinds` gives each matrix's type. The result is the path of the first part."""
        architecture = self.metadata["general.architecture"]
        writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
        for key, value in self.metadata.items():
            if key != "general.architecture":
                writer.add_key_value(key, value, GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            kind = GGMLQuantizationType[kinds(name) if values.ndim > 1 else "F32"]
            writer.add_tensor(name, gguf.quantize(values.copy(), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]

    def join(self, whole, *parts, axis=0):
        """As the converter does, if it is asked to, for matrices that take the same input."""
        for name in [name for name in self.tensors if f".{parts[0]}." in name]:
            names = [name.replace(parts[0], part) for part in parts]
            if all(each in self.tensors for each in names):
                joined = np.concatenate([self.tensors.pop(each) for each in names], axis)
                self.tensors[name.replace(parts[0], whole)] = joined


def converted(folder):
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    stored = {k: v.float().numpy() for k, v in load_file(folder / "model.safetensors").items()}
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    tensors = _tensors(architecture, config, stored) | _rope_tensors(config, rope)
    keys = _keys(architecture, config, rope, tensors)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return File({"general.architecture": architecture} | metadata | vocabulary_of(folder), tensors)


def _keys(architecture, config, rope, tensors):
    given = {key: value for key, value in (config | rope).items() if value is not None}
    keys = {ours: given[k] for ours, theirs in KEYS.items() for k in theirs.split() if k in given}
    layers, kinds = range(config["num_hidden_layers"]), config.get("layer_types") or []
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if SLIDING in kinds:
        keys["attention.sliding_window_pattern"] = [kind == SLIDING for kind in kinds]
        keys["rope.freq_base_swa"] = config["rope_parameters"].get(SLIDING, {}).get("rope_theta")
    if architecture in ("phi3", "qwen35", "qwen35moe"):
        keys["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
    if LINEAR in kinds:
        keys["ssm.inner_size"] = config["linear_value_head_dim"] * keys["ssm.time_step_rank"]
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    if architecture in ("lfm2", "gemma4"):
        keys["feed_forward_length"] = [len(tensors[f"blk.{i}.ffn_up.weight"]) for i in layers]
    if architecture == "lfm2":
        keys["feed_forward_length"] = keys["feed_forward_length"][0]
        heads = config["num_key_value_heads"]
        keys["attention.head_count_kv"] = [0 if kind == "conv" else heads for kind in kinds]
    if architecture == "gemma4":
        own = [config | config["per_layer_config"].get(str(i), {}) for i in layers]
        keys["attention.head_count_kv"] = [each["num_key_value_heads"] for each in own]
        keys["attention.key_length"] = own[-1]["head_dim"]
        keys["attention.key_length_swa"] = config["head_dim"]
    return keys


def _rope_tensors(config, rope):
    if rope["rope_type"] == "longrope":
        return {
            f"rope_factors_{n}.weight": np.float32(rope[f"{n}_factor"]) for n in ("short", "long")
        }
    if rope["rope_type"] == "proportional":
        pairs = max(each["head_dim"] for each in config["per_layer_config"].values()) // 2
        turns = np.arange(pairs) < int(pairs * rope["partial_rotary_factor"])
        return {"rope_freqs.weight": np.float32(np.where(turns, 1, 1e30))}
    if rope["rope_type"] == "llama3":
        periods = rope["rope_theta"] ** (np.arange(0, config["head_dim"], 2) / config["head_dim"])
        turns = rope["original_max_position_embeddings"] / (2 * np.pi * periods)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return {"rope_freqs.weight": np.float32(1 / (kept + (1 - kept) / rope["factor"]))}
    return {}


def _tensors(architecture, config, stored):
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config["num_hidden_layers"]), {}
    for name, values in stored.items():
        layer = "blk." + "".join(re.findall(r"layers\.(\d+)", name))
        if special := _experts(name, values, stored, config):
            tensors |= {f"{layer}.ffn_{ending}": each for ending, each in special.items()}
        elif ".experts." not in name:
            name = name.replace("dt_bias", "dt_proj.bias")
            name += ".weight" if name.endswith(("sinks", "layer_scalar")) else ""
            values = _changed(architecture, config, name, values)
            tensors[names.get_name(name, (".weight", ".bias"))] = values
    return tensors


def _experts(name, values, stored, config):
    if first := re.fullmatch(r"(.*experts)\.0\.(\w+)_proj\.weight", name):
        count = config.get("num_local_experts") or config["num_experts"]
        each = [stored[f"{first[1]}.{i}.{first[2]}_proj.weight"] for i in range(count)]
        return {f"{first[2]}_exps.weight": np.stack(each)}
    is_gpt_oss, ending = config["model_type"] == "gpt_oss", "bias" if "bias" in name else "weight"
    values = values.mT if is_gpt_oss and values.ndim == 3 else values
    if "input_linear" in name or "experts.gate_up_proj" in name:
        gate, up = (values[:, ::2], values[:, 1::2]) if is_gpt_oss else np.split(values, 2, axis=1)
        return {f"gate_exps.{ending}": gate, f"up_exps.{ending}": up}
    if "output_linear" in name or "experts.down_proj" in name:
        return {f"down_exps.{ending}": values}
    scales = {"router.scale": "gate_inp.scale", "router.per_expert_scale": "down_exps.scale"}
    return {ours: values for theirs, ours in scales.items() if name.endswith(theirs)}


def _changed(architecture, config, name, values):
    reorders = architecture in ("llama", "mistral3", "smollm3", "granite", "granitemoe")
    if reorders and re.search("[qk]_proj", name):
        halves = values.reshape(-1, 2, config["head_dim"] // 2, values.shape[1])
        return halves.swapaxes(1, 2).reshape(values.shape)
    if "linear_attn" in name and "norm" not in name:
        values = tiled(config, name, -np.exp(values) if "A_log" in name else values)
    elif architecture in ("gemma3", "qwen35", "qwen35moe") and "linear_attn" not in name:
        values = values + 1 if name.endswith("norm.weight") else values
    return values.squeeze() if values.ndim > 1 else values


def tiled(config, name, values, undo=False):
    """Qwen3.5's value heads, from side by side for each key head to one for each in turn."""
    if "out_proj" in name:
        return tiled(config, "", values.T, undo).T
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    has_keys = "qkv" in name or "conv1d" in name
    keys, rest = np.split(values, [2 * key_heads * config["linear_key_head_dim"] * has_keys])
    heads = (key_heads, value_heads // key_heads)[:: -1 if undo else 1]
    return np.concatenate([keys, rest.reshape(*heads, -1).swapaxes(0, 1).reshape(rest.shape)])


def vocabulary_of(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    ids, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    types = {token["id"]: 3 if token["special"] else 4 for token in added}
    if not (merges := tokenizer["model"]["merges"]):
        ids |= {"\0": len(ids), "\0\0": len(ids) + 1}  # the writer takes no empty array
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(ids, key=ids.get),
        "tokenizer.ggml.token_type": [types.get(token, 1) for token in range(len(ids))],
        "tokenizer.ggml.merges": merges or ["\0 \0"],
        "tokenizer.ggml.bos_token_id": ids[config["bos_token"]],
        "tokenizer.ggml.eos_token_id": ids[config["eos_token"]],
        "tokenizer.chat_template": config["chat_template"],
    }
