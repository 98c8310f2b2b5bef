"""Descriptions with no checkpoint behind them, and changed copies of a model."""

from dataclasses import fields, is_dataclass, replace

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


def with_every(model, kind, **changes):
    """Changes every part of the description that is a `kind`, however deep it lies."""

    def changed(part):
        if isinstance(part, tuple):
            return tuple(map(changed, part))
        if not is_dataclass(part):
            return part
        inner = {field.name: changed(getattr(part, field.name)) for field in fields(part)}
        return replace(part, **inner | (changes if isinstance(part, kind) else {}))

    return replace(model, description=changed(model.description))
