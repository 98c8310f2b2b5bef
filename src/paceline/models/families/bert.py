"""BERT, and so MiniLM, E5, BGE and GTE: an encoder, in which every token sees the whole text."""

from paceline.models.config import Config
from paceline.models.description import (
    Activation,
    Dense,
    Encoder,
    Layer,
    ModelDescription,
    Norm,
    PlainMlp,
    Pooling,
    SelfAttention,
    Weight,
)
from paceline.models.families.llama import MAX_LAYERS, bias_of

ARCHITECTURES = ("BertModel", "BertForMaskedLM", "BertForSequenceClassification")
DEFAULTS = {
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
}

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "exact_gelu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "relu": "relu",
    "silu": "silu",
}
_UNUSED = ("embeddings.position_ids", "embeddings.token_type_ids")
_POOLER = "model.pooler.dense"


def describe(config: Config) -> ModelDescription:
    return encoder(config, classifier=(_POOLER, "classifier"))


def encoder(
    config: Config, classifier: tuple[str, str], padding_token: int | None = None
) -> ModelDescription:
    """`classifier` names the two layers with which a cross-encoder scores its first token."""
    config.refuse_other_than({"position_embedding_type": ("absolute",), "is_decoder": (False,)})
    hidden, vocab_size = config.count("hidden_size"), config.count("vocab_size")
    positions = config.count("max_position_embeddings")
    first_position = 0 if padding_token is None else padding_token + 1
    if positions <= first_position:
        raise config.error("max_position_embeddings", f"must be above {first_position}")

    def table(name: str, rows: int) -> Weight:
        return Weight(f"model.embeddings.{name}_embeddings.weight", (rows, hidden))

    # A norm follows the embedding and each block, which is to say that one precedes the next block.
    layers, last_norm = [], _norm(config, "model.embeddings")
    for index in range(config.count("num_hidden_layers", most=MAX_LAYERS)):
        prefix = f"model.encoder.layer.{index}"
        attention, between = _attention(config, prefix), _norm(config, f"{prefix}.attention.output")
        layers.append(Layer(last_norm, attention, between, _mlp(config, prefix)))
        last_norm = _norm(config, f"{prefix}.output")
    scores = config.architecture().endswith("ForSequenceClassification")
    unused = {f"model.{name}" for name in _UNUSED}
    if not scores or _POOLER not in classifier:
        unused |= {f"{_POOLER}.weight", f"{_POOLER}.bias"}
    embedding = table("word", vocab_size)
    return ModelDescription(
        hidden_size=hidden,
        vocab_size=vocab_size,
        context_tokens=positions - first_position,
        embedding=embedding,
        layers=tuple(layers),
        final_norm=last_norm,
        output=embedding,
        tied_output=True,
        encoder=Encoder(
            table("position", positions),
            table("token_type", config.count("type_vocab_size")),
            padding_token,
        ),
        pooling=_scoring(config, *classifier) if scores else Pooling("embed", "mean"),
        unused=frozenset(unused),
    )


def _attention(config: Config, prefix: str) -> SelfAttention:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    if hidden % heads:
        raise config.error("num_attention_heads", f"({heads}) must divide hidden_size ({hidden})")
    query, key, value, output = (
        Weight(f"{prefix}.attention.{name}.weight", (hidden, hidden))
        for name in ("self.query", "self.key", "self.value", "output.dense")
    )
    return SelfAttention(
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        scale=(hidden // heads) ** -0.5,
        rope=None,
        query=query,
        key=key,
        value=value,
        output=output,
        biases=(bias_of(query), bias_of(key), bias_of(value)),
        output_bias=bias_of(output),
    )


def _mlp(config: Config, prefix: str) -> PlainMlp:
    hidden, inner = config.count("hidden_size"), config.count("intermediate_size")
    up = Weight(f"{prefix}.intermediate.dense.weight", (inner, hidden))
    down = Weight(f"{prefix}.output.dense.weight", (hidden, inner))
    activation = _ACTIVATIONS[config.one_of("hidden_act", tuple(_ACTIVATIONS))]
    return PlainMlp(up, bias_of(up), down, bias_of(down), activation)


def _norm(config: Config, prefix: str) -> Norm:
    weight = Weight(f"{prefix}.LayerNorm.weight", (config.count("hidden_size"),))
    return Norm(weight, config.positive("layer_norm_eps"), bias=bias_of(weight))


def _scoring(config: Config, first: str, second: str) -> Pooling:
    labels = config.count("num_labels", default=config.section("id2label").size() or 2)
    if labels != 1:
        raise config.error("id2label", f"has {labels} labels, and a reranker gives just one score")
    hidden = config.count("hidden_size")
    inner, score = (
        Weight(f"{first}.weight", (hidden, hidden)),
        Weight(f"{second}.weight", (1, hidden)),
    )
    dense = Dense(inner, bias_of(inner), "tanh"), Dense(score, bias_of(score), "sigmoid")
    return Pooling("rerank", "cls", dense)
