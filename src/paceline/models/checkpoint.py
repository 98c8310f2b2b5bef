"""A model's tensors by their job, each checked against the description."""

from dataclasses import dataclass
from pathlib import Path

from paceline.errors import PacelineError
from paceline.models.description import ModelDescription
from paceline.models.tensors import STORED_AS, Tensor, WeightsFile

_EMBEDDING = "model.embed_tokens.weight"
_OUTPUT = "lm_head.weight"


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    attention_output: Tensor
    mlp_norm: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor
    # Only some families have these.
    query_key_value_bias: tuple[Tensor, Tensor, Tensor] | None
    query_norm: Tensor | None
    key_norm: Tensor | None


@dataclass(frozen=True, slots=True)
class Checkpoint:
    embedding: Tensor
    layers: tuple[Layer, ...]
    final_norm: Tensor
    output: Tensor  # the very same object as `embedding` when the two are stored once


def open_checkpoint(paths: list[Path], description: ModelDescription, model: str) -> Checkpoint:
    """Read the headers of the weights' files, and none of their values."""
    unclaimed = _Unclaimed([WeightsFile(path) for path in paths], model)
    embedding, output = _claim_tables(unclaimed, description)
    checkpoint = Checkpoint(
        embedding=embedding,
        layers=tuple(_claim_layer(unclaimed, description, i) for i in range(description.layers)),
        final_norm=unclaimed.claim("model.norm.weight", description.hidden_size),
        output=output,
    )
    unclaimed.refuse_the_rest()
    return checkpoint


class _Unclaimed:
    """The tensors that have not been given a job yet."""

    def __init__(self, files: list[WeightsFile], model: str) -> None:
        self.tensors = {name: tensor for file in files for name, tensor in file.tensors().items()}
        self._model = model

    def claim(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensors.pop(name, None)
        if tensor is None:
            raise self._error(f"its weights lack {name}")
        if tensor.dtype not in STORED_AS:
            raise self._error(f"{name} is {tensor.dtype}, and only BF16, F16 and F32 are supported")
        if tensor.shape != shape:
            raise self._error(
                f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        return tensor

    def refuse_the_rest(self) -> None:
        """A bias or a layer left over means that we would compute some other model."""
        for name in self.tensors:
            # Old checkpoints store the rotary frequencies, which transformers recomputes too.
            if name.startswith(("model.", "lm_head.")) and not name.endswith(".inv_freq"):
                raise self._error(f"its weights hold {name}, for which config.json has no place")

    def _error(self, reason: str) -> PacelineError:
        return PacelineError(f"cannot run {self._model}: {reason}; use the model as published")


def _claim_tables(unclaimed: _Unclaimed, description: ModelDescription) -> tuple[Tensor, Tensor]:
    """The embedding and the output layer. Tied, they may be stored under either name, or both."""
    shape = (description.vocab_size, description.hidden_size)
    stored = [name for name in (_EMBEDDING, _OUTPUT) if name in unclaimed.tensors]
    if description.tied_output and len(stored) == 1:
        table = unclaimed.claim(stored[0], *shape)
        return table, table
    return unclaimed.claim(_EMBEDDING, *shape), unclaimed.claim(_OUTPUT, *shape)


def _claim_layer(unclaimed: _Unclaimed, description: ModelDescription, index: int) -> Layer:
    def claim(part: str, *shape: int) -> Tensor:
        return unclaimed.claim(f"model.layers.{index}.{part}.weight", *shape)

    def claim_bias(part: str, size: int) -> Tensor:
        return unclaimed.claim(f"model.layers.{index}.self_attn.{part}.bias", size)

    def claim_head_norm(part: str) -> Tensor | None:
        return claim(part, description.head_dim) if description.query_key_norm else None

    hidden, inner = description.hidden_size, description.intermediate_size
    query_size = description.heads * description.head_dim
    kv_size = description.kv_heads * description.head_dim
    biases = None
    if description.query_key_value_bias:
        query_bias = claim_bias("q_proj", query_size)
        biases = query_bias, claim_bias("k_proj", kv_size), claim_bias("v_proj", kv_size)
    return Layer(
        attention_norm=claim("input_layernorm", hidden),
        query=claim("self_attn.q_proj", query_size, hidden),
        key=claim("self_attn.k_proj", kv_size, hidden),
        value=claim("self_attn.v_proj", kv_size, hidden),
        attention_output=claim("self_attn.o_proj", hidden, query_size),
        mlp_norm=claim("post_attention_layernorm", hidden),
        gate=claim("mlp.gate_proj", inner, hidden),
        up=claim("mlp.up_proj", inner, hidden),
        down=claim("mlp.down_proj", hidden, inner),
        query_key_value_bias=biases,
        query_norm=claim_head_norm("self_attn.q_norm"),
        key_norm=claim_head_norm("self_attn.k_norm"),
    )
