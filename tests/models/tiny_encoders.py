"""Small random encoders, and sentence-transformers' files for any tiny model."""

import json

_CONTROL_TOKENS = ["<s>", "<pad>", "</s>"]
_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 40,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "vocab_size": 270,
    "initializer_range": 0.2,
    "pad_token_id": 1,
    "num_labels": 1,
}


def save_tiny_encoder(folder, task="embed", family="bert", dtype="float32", **config):
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

    is_bert = family == "bert"
    sizes = {"max_position_embeddings": 128 if is_bert else 130, "type_vocab_size": 1 + is_bert}
    kind = AutoModel if task == "embed" else AutoModelForSequenceClassification
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(family, **_CONFIG | sizes | config))
    for name, weight in model.named_parameters():
        if "LayerNorm" in name or "bias" in name:  # all ones or all zeros would hide a mix-up
            torch.nn.init.normal_(weight, mean=weight.mean().item(), std=0.3)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    _save_tokenizer(folder, "<s> $A </s> $B:1 </s>:1" if is_bert else "<s> $A </s> </s> $B </s>")
    return folder


def _save_tokenizer(folder, pair):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    pieces = _CONTROL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_CONTROL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair=pair, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def add_modules(folder, pooling, dense=(), normalize=False, **files):
    """`dense` has each layer's (weight, bias, config). `files` are further configs, by stem."""
    from safetensors.numpy import save_file

    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize]
    files["modules"] = [
        {
            "idx": at,
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    files["1_Pooling/config"] = pooling
    for at, (weight, bias, config) in enumerate(dense, 2):
        sizes = {"out_features": len(weight), "bias": bias is not None}
        files[f"{at}_Dense/config"] = sizes | config
        (folder / f"{at}_Dense").mkdir()
        biases = {} if bias is None else {"linear.bias": bias}
        save_file({"linear.weight": weight} | biases, folder / f"{at}_Dense/model.safetensors")
    for stem, content in files.items():
        (folder / stem).parent.mkdir(exist_ok=True)
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder
