"""Which models the GPU runner can compute. This needs no PyTorch."""

from paceline.models import ModelDescription

_MAX_HEAD_DIM = 256  # so that a task fits in 99 KiB of shared memory, as every GPU since Ampere has
PREFILL_ROWS = 64  # of one attention task, which takes a token's whole group of heads


def missing_block(model: ModelDescription) -> str | None:
    """A sentence that names what the model needs and the GPU runner lacks, if there is anything."""
    first = model.mixers[0]
    if model.expert_blocks:
        missing = "experts"
    elif len({(mixer.heads, mixer.kv_heads, mixer.head_dim) for mixer in model.mixers}) > 1:
        missing = "layers with different head sizes"
    elif first.head_dim > _MAX_HEAD_DIM:
        missing = f"heads of more than {_MAX_HEAD_DIM} values"
    elif first.heads // first.kv_heads > PREFILL_ROWS:
        missing = f"groups of more than {PREFILL_ROWS} heads"
    elif any(m.rope and 2 * len(m.rope.frequencies) < m.head_dim for m in model.mixers):
        missing = "rope on part of a head"
    else:
        return None
    return f"this model has {missing}, which the GPU runner lacks"
