"""Descriptions with no checkpoint behind them, and changed copies of a model."""

from dataclasses import replace

from paceline.models.families import describe


def llama_shape(heads, kv_heads, head_dim, **config):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    small = {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 80, "vocab_size": 320}
    return describe({"model_type": "llama"} | small | sizes | config)


def with_description(model, **changes):
    return replace(model, description=replace(model.description, **changes))


def with_blocks(model, role, **changes):
    """Changes the `mixer` or the `feed_forward` of every layer."""
    layers = tuple(
        replace(layer, **{role: replace(getattr(layer, role), **changes)})
        for layer in model.description.layers
    )
    return with_description(model, layers=layers)
