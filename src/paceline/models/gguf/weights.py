"""Finds each weight of a description among a GGUF file's tensors, as the checkpoint had it.

Only whole rows are ever moved, so a quantized matrix keeps its blocks and its exact values.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache

import gguf
import numpy as np

from paceline.errors import PacelineError
from paceline.models.description import Experts, ModelDescription, Weight, weights_in
from paceline.models.gguf.architectures import Architecture
from paceline.models.gguf.contents import Contents
from paceline.models.gguf.header import shown
from paceline.models.weights.checkpoint import Checkpoint
from paceline.models.weights.tensors import FLOAT_TYPES, Floats, Tensor, computed

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    # Within a layer
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.sinks": "attn_sinks.weight",
    # Experts
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    # Qwen3.5
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    # Gemma 4
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    # LFM2
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
}
# The converter may join matrices that take the same input, one after another.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_IN_CHECKPOINT = re.compile(r"(?:model\.layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?")
_IN_CONFIG = "rope_"  # these were read with the metadata


def find_weights(
    contents: Contents, architecture: Architecture, description: ModelDescription
) -> Checkpoint:
    finder = _Finder(contents.tensors, {**_NAMES, **architecture.names})
    found = {w: t for block in description.expert_blocks for w, t in finder.experts(block)}
    others = [weight for weight in weights_in(description) if weight not in found]
    if description.tied_output:
        others.remove(description.output)
    finder.take_apart(others)
    head_dims = {
        weight: mixer.head_dim
        for mixer in (description.attentions if architecture.pairs_neighbours else ())
        for weight in (mixer.query, mixer.key, *mixer.biases[:2])
    }
    for weight in others:
        name = finder.name_of(weight.name)
        tensor = finder.take(name, weight.stored_shape)
        if weight in head_dims:
            tensor = _halves_together(tensor, head_dims[weight])
        for pattern, undo in architecture.undo.items():
            if re.search(pattern, name):
                tensor = computed(undo, tensor.shape, tensor)
        found[weight] = tensor if weight.rows is None else tensor.part(weight.rows)
    found.setdefault(description.output, found[description.embedding])
    finder.refuse_the_rest(
        *map(finder.name_of, description.unused), *_further(contents, description)
    )
    return found


class _Finder:
    def __init__(self, tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> None:
        self._tensors, self._names = dict(tensors), names
        self._taken: set[str] = set()

    def name_of(self, in_checkpoint: str) -> str:
        layer, stem, ending = _parse(in_checkpoint)
        name = self._names[stem] + ending
        return name if layer is None else f"blk.{layer}.{name}"

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if not (tensor := self._tensors.get(name)):
            raise PacelineError(f"{name} is missing")
        if tensor.shape != shape and not _is_squeezed(tensor.shape, shape):
            raise PacelineError(
                f"{name} has the shape {list(tensor.shape)}, but the metadata imply {list(shape)}"
            )
        is_quantized_vector = len(tensor.shape) == 1 and tensor.dtype not in FLOAT_TYPES
        if is_quantized_vector or not _can_decode(tensor.dtype):
            raise PacelineError(f"{name} is {tensor.dtype}, which is not supported")
        self._taken.add(name)
        return tensor if tensor.shape == shape else computed(np.ravel, shape, tensor)

    def experts(self, block: Experts) -> Iterator[tuple[Weight, Tensor]]:
        """However a checkpoint stores them, the file has a stack of matrices for each role."""
        prefix, count = f"blk.{_parse(block.router.name)[0]}.ffn_", len(block.experts)
        is_joined = f"{prefix}gate_up_exps.weight" in self._tensors
        for roles in [("gate", "up"), ("down",)] if is_joined else [("gate",), ("up",), ("down",)]:
            weights = [getattr(expert, role) for expert in block.experts for role in roles]
            height, width = weights[0].shape
            name = f"{prefix}{'_'.join(roles)}_exps.weight"
            stack = self.take(name, (count, len(roles) * height, width))
            for index, weight in enumerate(weights):
                yield weight, stack.part(range(index * height, (index + 1) * height))
        for index, expert in enumerate(block.experts):
            if expert.gate_up_bias and expert.down_bias:
                gate, up, down = (
                    self.take(
                        f"{prefix}{role}_exps.bias", (count, getattr(expert, role).shape[0])
                    ).part(range(index, index + 1))
                    for role in ("gate", "up", "down")
                )
                yield expert.gate_up_bias, computed(_alternate, expert.gate_up_bias.shape, gate, up)
                yield expert.down_bias, down

    def take_apart(self, weights: list[Weight]) -> None:
        shapes = {self.name_of(weight.name): weight.stored_shape for weight in weights}
        for name in self._tensors.keys() - shapes.keys():
            stem = name.rpartition(".")[0].rpartition(".")[2]
            parts = [name.replace(stem, part) for part in _JOINED.get(stem, ())]
            if parts and all(part in shapes and part not in self._tensors for part in parts):
                ends = np.cumsum([shapes[part][0] for part in parts]).tolist()
                whole = self.take(name, (ends[-1], *shapes[parts[0]][1:]))
                for part, end in zip(parts, ends, strict=True):
                    self._tensors[part] = whole.part(range(end - shapes[part][0], end))

    def refuse_the_rest(self, *unused: str) -> None:
        """A bias or a layer left over means that we would compute some other model."""
        for name in sorted(self._tensors.keys() - self._taken):
            if not name.startswith((_IN_CONFIG, *unused)):
                raise PacelineError(f"there is a tensor {shown(name)}, which is not supported")


def _further(contents: Contents, description: ModelDescription) -> list[str]:
    """How the names begin in the layers that predict further tokens."""
    stored = contents.get(f"{contents.get('general.architecture', str)}.block_count", int)
    return [f"blk.{layer}." for layer in range(len(description.layers), stored)]


def _parse(name: str) -> tuple[str | None, str, str]:
    """The layer, the name within it, and its ending."""
    parts = _IN_CHECKPOINT.fullmatch(name)
    assert parts
    return parts[1], parts[2], parts[3] or ""


def _halves_together(tensor: Tensor, head_dim: int) -> Tensor:
    """The file has rows i and i + head_dim / 2 of a head side by side."""
    rows = np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2)
    return tensor.part(rows.swapaxes(1, 2).reshape(-1))


def _is_squeezed(stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """A convolution's taps, or a matrix of one row, lose their dimensions of size 1."""
    return 1 in shape and stored == tuple(size for size in shape if size > 1)


def _alternate(first: Floats, second: Floats) -> Floats:
    return np.stack([first, second], axis=-1)


@cache
def _can_decode(dtype: str) -> bool:
    kind = gguf.GGMLQuantizationType[dtype]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
