"""Which models the GPU runner can compute. This needs no PyTorch."""

from collections.abc import Iterator

from paceline.models import ModelDescription
from paceline.models.description import GatedDeltaRule, Layer, Mlp, SelfAttention

_MAX_HEAD_DIM = 256  # so that a task fits in 99 KiB of shared memory, as every GPU since Ampere has
PREFILL_ROWS = 64  # of one attention task, which takes a token's whole group of heads


def gpu_context_tokens(model: ModelDescription) -> int:
    """The GPU runner has no sliding windows. Up to its length, a window hides nothing."""
    return min([model.context_tokens, *(each.window for each in model.attentions if each.window)])


def missing_block(model: ModelDescription) -> str | None:
    """A sentence that names what the model needs and the GPU runner lacks, if there is anything."""
    if model.pooling:
        return "this model embeds or reranks, which the GPU runner does not"
    missing = list(dict.fromkeys(name for name, needed in _needs(model) if needed))
    if not missing:
        return None
    *others, last = missing
    listed = f"{', '.join(others)} and {last}" if others else last
    return f"this model has {listed}, which the GPU runner lacks"


def _needs(model: ModelDescription) -> Iterator[tuple[str, object]]:
    """Each thing that the GPU runner lacks, and whether the model has it."""
    for layer in model.layers:
        yield from _layer_needs(layer)
    shapes = {(each.heads, each.kv_heads, each.head_dim) for each in model.attentions}
    yield "layers with different head sizes", len(shapes) > 1
    yield "per-layer embeddings", model.per_layer_embedding
    yield "capped logits", model.logits_cap


def _layer_needs(layer: Layer) -> Iterator[tuple[str, object]]:
    mixer, block = layer.mixer, layer.feed_forward
    if isinstance(mixer, SelfAttention):
        yield from _attention_needs(mixer)
    elif isinstance(mixer, GatedDeltaRule):
        yield "the gated delta rule", True
    else:
        yield "short convolutions", True
    if isinstance(block, Mlp):
        yield "an activation other than SiLU", block.activation != "silu"
        yield "biases in an MLP", block.gate_up_bias or block.down_bias
    else:
        yield "experts", True
    yield "norms that add 1 to their weights", layer.mixer_norm.offset
    yield "norms after a block", layer.mixer_output_norm or layer.feed_forward_output_norm
    yield "a scale on each layer", layer.output_scale


def _attention_needs(block: SelfAttention) -> Iterator[tuple[str, object]]:
    yield f"heads of more than {_MAX_HEAD_DIM} values", block.head_dim > _MAX_HEAD_DIM
    yield f"groups of more than {PREFILL_ROWS} heads", block.heads // block.kv_heads > PREFILL_ROWS
    yield "rope on part of a head", block.rope and 2 * len(block.rope.frequencies) < block.head_dim
    yield "gated attention", block.gated
    yield "attention sinks", block.sinks
    yield "a bias on attention's output", block.output_bias
    yield "queries that grow with their position", block.query_growth
    yield "norms on values", block.value_norm_eps
    yield "layers that reuse keys and values", block.kv_layer is not None
    yield "keys that serve as values", block.key and not block.value
