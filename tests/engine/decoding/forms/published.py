"""Runs the families' checks on published templates and vocabularies, which are not ours to keep.

    python -m tests.engine.decoding.forms.published LLAMA_CPP/models/templates [FAMILY=MODEL ...]

The vocabularies are the `ggml-vocab-*.gguf` files beside that folder. A family that has none there
gets Llama 3's, with its own markers added. Each MODEL is checked with its own tokenizer.
"""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import tokenizers

from paceline.models import load_model
from paceline.models.gguf.contents import read_contents
from paceline.models.gguf.vocabulary import read_merges, read_tokens, read_vocabulary
from tests.engine.decoding.forms import checks
from tests.engine.decoding.forms.families import ASKING, FAMILIES
from tests.engine.decoding.forms.stage import Barred, Stage, staged

# Each template's family, and the name of its vocabulary.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": ("qwen2.5", "qwen2"),
    "Qwen-Qwen3-0.6B": ("qwen3", "qwen2"),
    "Qwen3.5-4B": ("qwen3.5", "qwen35"),
    "Qwen3-Coder": ("qwen3-coder", "qwen2"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("r1-distill", "llama-bpe"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("r1-distill", "qwen2"),
    "google-gemma-4-31B-it": ("gemma4", "gemma-4"),
    "openai-gpt-oss-120b": ("gpt-oss", "llama-bpe"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", "llama-bpe"),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", "llama-bpe"),
    "meta-llama-Llama-3.3-70B-Instruct": ("llama3", "llama-bpe"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("ministral", "llama-bpe"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral-small", "llama-bpe"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral-nemo", "llama-bpe"),
    "LFM2-8B-A1B": ("lfm2", "llama-bpe"),
    "LFM2.5-Instruct": ("lfm2", "llama-bpe"),
    "LFM2.5-8B-A1B": ("lfm2.5", "llama-bpe"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite3", "refact"),
    "microsoft-Phi-3.5-mini-instruct": ("smollm2", "phi-3"),
}
_R1_END = "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>"
_OWN_ENDS = {"r1-distill": _R1_END, "smollm2": "<|end|>"}


@cache
def _vocabulary(path):
    contents = read_contents([path])
    tokens = read_tokens(contents)
    return read_vocabulary(contents, tokens, read_merges(contents, tokens), path).backend.to_str()


def _stage(folder, template, name, vocabulary):
    family, end = FAMILIES[name], _OWN_ENDS.get(name, FAMILIES[name].special[0])
    path = folder.parent / f"ggml-vocab-{vocabulary}.gguf"
    backend = tokenizers.Tokenizer.from_str(_vocabulary(path))
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in (end, *family.special) if text not in known])
    backend.add_tokens([text for text in family.ordinary if text not in known])
    return staged((folder / f"{template}.jinja").read_text(), backend, end)


def _own_stage(name):
    model = load_model(name)
    return Stage(model.tokenizer, model.description.vocab_size)


def _check(label, stage, family):
    asking = replace(ASKING, reasoning_effort="high")  # Gemma 4 does not think unless it is asked
    try:
        cuts = checks.every_cut_reads_the_same(stage, family, asking)
        checks.round_trip_renders(stage, family, asking)
        share = checks.cached_share(stage, family, asking)
        assert share >= 0.9, f"only {share:.1%} is cached"
    except (AssertionError, Barred, ValueError) as error:
        print(f"FAILED {label}: {error!r}")
        return False
    print(f"ok     {label}: {cuts} cuts, and {share:.1%} of the tenth prompt is cached")
    return True


def main(folder, *models):
    passed = [
        _check(template, _stage(Path(folder), template, *kind), FAMILIES[kind[0]])
        for template, kind in TEMPLATES.items()
    ]
    for name, _, model in (given.partition("=") for given in models):
        passed.append(_check(model, _own_stage(model), FAMILIES[name]))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
