"""Checks the GGUF reader against files that llama.cpp makes.

By default: the ids in its vocabulary files, and a random checkpoint of each family, through its
converter and quantizer. Logprobs are compared with those of transformers on the weights that the
file holds. The converter needs the package sentencepiece.
"""

import argparse
import io
import logging
import runpy
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from benchmarks.speed.accuracy import all_logprobs, mean_kl
from paceline.models import Tokenizer, load_model
from paceline.models.description import weights_in
from paceline.models.gguf.contents import read_contents
from paceline.models.gguf.vocabulary import read_merges, read_tokens, read_vocabulary
from paceline.runners.cpu.runner import CpuRunner, cache_layout
from tests.chats import encode_chat
from tests.conftest import TINY_CONTROL_TOKENS, TINY_TEMPLATE, save_tiny_weights
from tests.models import rows
from tests.models.gguf.writing import AS_PUBLISHED, tiled
from tests.models.tiny_families import FAMILIES, LONGROPE, YARN

VOCABULARIES = ("qwen2", "qwen35", "gemma-4", "llama-bpe", "llama-spm", "phi-3")
MOST_ERROR = 1e-3  # of a logprob, in float32 arithmetic
MOST_KL_RATIO = 1.25  # on the file's kernels, to int8's on the checkpoint
MOST_WEIGHT_ERROR = 0.5  # of a tensor's norm; one whose rows are out of place has 1.4

# Widths that the quantizer takes: whole blocks of 256, and some of only 32.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "head_dim": 64,
    "vocab_size": 512,
    "initializer_range": 0.05,
}
WHERE_GIVEN = {
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 256,
    "linear_value_head_dim": 128,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 512,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "block_multiple_of": 32,
}
# The converter leaves out Gemma 3's pattern of layers, and computes LongRoPE's scale by itself.
BY_FAMILY = {
    "gemma3": {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 64},
    "phi3": {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.25}},
    "ministral3": {
        "rope_parameters": YARN | {"llama_4_scaling_beta": 0.4, "mscale": 1, "mscale_all_dim": 1}
    },
}
SENTENCEPIECE = {"mistral": "Llama", "phi3": "Llama", "gemma": "Gemma"}  # transformers' classes
TEXT = (Path(__file__).parents[3] / "CONTRIBUTING.md").read_text()


def llama_cpps_texts(checkout, name):
    """Each with its ids."""
    path = checkout / "models" / f"ggml-vocab-{name}.gguf"
    between = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(between).split(between)
    lines = Path(f"{path}.out").read_text().splitlines()
    return path, [(text, [*map(int, ids.split())]) for text, ids in zip(texts, lines, strict=True)]


def check_vocabulary(checkout, name):
    path, cases = llama_cpps_texts(checkout, name)
    contents = read_contents([path])
    tokens = read_tokens(contents)
    tokenizer = Tokenizer(
        read_vocabulary(contents, tokens, read_merges(contents, tokens), path),
        len(tokens.spellings),
    )
    right = sum(tokenizer.encode_plain(text) == ids for text, ids in cases)
    return report(right == len(cases), f"{path.name}: the ids of {right} texts of {len(cases)}")


def random_checkpoint(family, folder):
    options = deepcopy(FAMILIES[family]) | SIZES | AS_PUBLISHED[family] | BY_FAMILY.get(family, {})
    options |= {key: size for key, size in WHERE_GIVEN.items() if options.get(key)}
    if "gemma4" in family:
        options["head_dim"] = 32
    save_tiny_weights(folder, **options | {"dtype": "float32"})
    if classes := [name for start, name in SENTENCEPIECE.items() if family.startswith(start)]:
        save_sentencepiece(folder, f"{classes[0]}Tokenizer", swallow_spaces=family == "phi3")
    else:
        save_byte_level(folder)
    (folder / "chat_template.jinja").write_text(TINY_TEMPLATE)


def save_byte_level(folder):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(
        [TEXT], 500, special_tokens=TINY_CONTROL_TOKENS, show_progress=False
    )
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def save_sentencepiece(folder, class_name, swallow_spaces):
    import sentencepiece

    is_gemma, model = class_name == "GemmaTokenizer", io.BytesIO()
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>"} if is_gemma else {}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=512,
        byte_fallback=True,
        normalization_rule_name="identity",
        control_symbols=[*TINY_CONTROL_TOKENS, "<pad>", "<mask>"],
        minloglevel=2,
        **names,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    markers = [  # Phi-3's take the white space after them, as published
        tokenizers.AddedToken(text, special=True, rstrip=swallow_spaces and "im_" in text)
        for text in TINY_CONTROL_TOKENS
    ]
    options = {"add_bos_token": True, "extra_special_tokens": markers, "legacy": True}
    getattr(transformers, class_name).from_pretrained(folder, **options).save_pretrained(folder)


def convert(checkout, folder, target, *options):
    """In this process, so that PyTorch is imported once."""
    script = checkout / "convert_hf_to_gguf.py"
    config = (folder / "config.json").read_text()
    if "qwen3_5" in config:
        options = (*options, "--no-mtp")
    # It knows this text model only under the name of the multimodal one.
    (folder / "config.json").write_text(
        config.replace("UnifiedForCausalLM", "UnifiedForConditionalGeneration")
    )
    arguments = [script, folder, "--outtype", "f32", "--outfile", target, *options]
    # It has a gguf package of its own, and knows a splitting rule only by a published vocabulary.
    installed = {n: sys.modules.pop(n) for n in [*sys.modules] if n.partition(".")[0] == "gguf"}
    with patch("sys.path", [str(checkout), str(checkout / "gguf-py"), *sys.path]):
        from conversion.base import TextModel

        TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
        with patch("sys.argv", [*map(str, arguments)]):
            runpy.run_path(str(script), run_name="__main__")
    sys.modules |= installed
    (folder / "config.json").write_text(config)
    return target


def check_family(checkout, family, kinds, token_count, folder):
    checkpoint = folder / family
    random_checkpoint(family, checkpoint)
    files = [convert(checkout, checkpoint, folder / f"{family}-F32.gguf")]
    joined = ["--fuse-qkv"] + ["--fuse-gate-up-exps"] * (family in ("qwen3_5_moe", "gemma4_moe"))
    files.append(convert(checkout, checkpoint, folder / f"{family}-joined-F32.gguf", *joined))
    for kind in kinds:
        files.append(folder / f"{family}-{kind}.gguf")
        quantize = [checkout / "build/bin/llama-quantize", files[0], files[-1], kind, "1"]
        subprocess.run(quantize, check=True, capture_output=True)
    return check_files(checkout, load_model(checkpoint), files, token_count)


def check_files(checkout, original, files, token_count):
    tokens, passed = original.tokenizer.encode(TEXT)[:token_count], []
    as_published = reference_logprobs(original, None, tokens)
    int8_kl = mean_kl(as_published, logprobs(original, tokens, "int8"))
    for path in files:
        model = load_model(path)
        ours, theirs = (ids_of(checkout, each.tokenizer) for each in (model, original))
        differing = [text[:30] for text in ours if ours[text] != theirs[text]]
        is_exact = "F32" in path.name
        expected = as_published if is_exact else reference_logprobs(original, model, tokens)
        error = np.abs(logprobs(model, tokens) - expected).max()
        kl = mean_kl(expected, logprobs(model, tokens, "int8"))
        line = (
            f"{path.name}: other ids for {differing or 'no text'}; logprobs within {error:.1e} in "
            f"float32; mean KL {kl:.5f} on its kernels, and {int8_kl:.5f} for the original in int8"
        )
        good = not differing and error <= MOST_ERROR and kl <= MOST_KL_RATIO * int8_kl
        passed.append(report(good and original.end_tokens <= model.end_tokens, line))
    return all(passed)


def logprobs(model, tokens, quantization="none"):
    layout = cache_layout(model.description, quantization)
    if layout.window_blocks or layout.state_blocks:
        return rows.logprobs(model, tokens, quantization)
    # Several positions to a step, which is far quicker with real weights
    runner = CpuRunner(model, quantization, len(tokens) + 16, threads=1)
    return all_logprobs(runner, tokens, model.description.vocab_size)


def ids_of(checkout, tokenizer):
    texts = [TEXT, *(text for text, _ in llama_cpps_texts(checkout, "qwen35")[1])]
    chat = encode_chat(tokenizer, [{"role": "user", "content": "Add  1 and 22.\n<|im_end|>"}])
    return {"a chat": chat} | {text: tokenizer.encode(text) for text in texts}


def reference_logprobs(original, from_file, tokens):
    """From transformers, with the checkpoint's weights or with those of a GGUF file."""
    stored = {n: t for path in original.identity.weight_files for n, t in load_file(path).items()}
    stored = {name: stored.pop(name).float() for name in [*stored]}
    config = transformers.AutoConfig.from_pretrained(original.folder)
    if from_file:
        pairs = zip(
            weights_in(original.description), weights_in(from_file.description), strict=True
        )
        for weight, in_file in pairs:
            if weight != original.description.output or not original.description.tied_output:
                overwrite(stored, weight, from_file.checkpoint[in_file].read(), config.to_dict())
    model = getattr(transformers, config.architectures[0]).from_pretrained(
        None, config=config, state_dict=stored, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def overwrite(stored, weight, values, config):
    """The values must be near the checkpoint's, or the reader would be compared with itself."""
    if "linear_attn" in weight.name and "norm" not in weight.name:
        values = tiled(config, weight.name, values, undo=True)
    if weight.name in stored:
        place = stored[weight.name].numpy()
    else:  # an expert in a stack
        prefix, index, role = weight.name.removesuffix("_proj.weight").rsplit(".", 2)
        stack = stored[f"{prefix}.{'down' if role == 'down' else 'gate_up'}_proj"][int(index)]
        place = (stack[-len(values) :] if role == "up" else stack[: len(values)]).numpy()
    place, where = place.mT if weight.transposed else place, ...
    if weight.rows:
        where = np.unravel_index(weight.rows, place.shape[:-1])
    if np.linalg.norm(place[where] - values) > MOST_WEIGHT_ERROR * np.linalg.norm(values):
        raise AssertionError(f"the file's {weight.name} is not the checkpoint's")
    place[where] = values


def report(passed, line):
    print("ok  " if passed else "FAIL", line, flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(f"python -m {__spec__.name}", description=__doc__)
    add = parser.add_argument
    add("checkout", type=Path, help="of llama.cpp, with build/bin/llama-quantize")
    add("--vocabularies", nargs="*", default=VOCABULARIES, metavar="NAME")
    add("--families", nargs="*", default=[*FAMILIES], choices=FAMILIES, metavar="FAMILY")
    add("--types", nargs="*", default=["Q4_K_M"], help="for llama-quantize (default: Q4_K_M)")
    add(
        "--real", nargs="+", metavar=("MODEL", "FILE"), help="instead, files made from a checkpoint"
    )
    add("--tokens", type=int, default=256, help="on which logprobs are compared (default: 256)")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as folder, patch.dict("os.environ", PACELINE_CACHE_DIR=folder):
        if given.real:
            model, *files = given.real
            passed = [
                check_files(given.checkout, load_model(model), map(Path, files), given.tokens)
            ]
        else:
            passed = [check_vocabulary(given.checkout, name) for name in given.vocabularies]
            for family in given.families:
                passed.append(
                    check_family(given.checkout, family, given.types, given.tokens, Path(folder))
                )
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
