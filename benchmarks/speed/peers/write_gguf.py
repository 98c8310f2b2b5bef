"""Writes a Llama folder's weights as a Q8_0 GGUF file. Prompts are ids, so it has no tokenizer."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

_TYPES = gguf.GGMLQuantizationType


def write(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_dim)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with gguf.utility.SafetensorsLocal(folder / "model.safetensors") as tensors:
        for name, tensor in tensors.items():
            stored = np.asarray(tensor.mmap_bytes())
            values = gguf.dequantize(stored, _TYPES[tensor.dtype]).reshape(tensor.shape)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = _pair_neighbours(values, head_dim)
            kind = _TYPES.Q8_0 if values.ndim == 2 else _TYPES.F32
            new_name = names.get_name(name, try_suffixes=[".weight"])
            writer.add_tensor(new_name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pair_neighbours(matrix: np.ndarray, head_dim: int) -> np.ndarray:
    """llama.cpp turns a head's values 2i and 2i + 1 together; transformers, i and i + half."""
    order = np.arange(head_dim).reshape(2, -1).T.ravel()
    return matrix.reshape(-1, head_dim, matrix.shape[1])[:, order].reshape(matrix.shape)


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(sys.argv[2]))
