"""The engines of the GPU benchmark, and its models.

An engine yields `generate(prompts, output_tokens)`, which returns the length of each answer.
"""

from contextlib import contextmanager
from pathlib import Path

import tokenizers
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig

from paceline import LLM, SamplingParams

_NO_TOKEN = -1  # as the end token, so that every answer runs to its length


def save_random_model(folder: Path, shape: dict, device: str) -> None:
    """A Llama in bfloat16 with no end token, and a tokenizer that knows only bytes."""
    config = LlamaConfig(
        **shape, max_position_embeddings=8192, bos_token_id=None, eos_token_id=None
    )
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: token for token, letter in enumerate(letters)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def load_reference(folder: Path, device: str):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)


@contextmanager
def paceline(folder: Path, device: str):
    def generate(prompts, output_tokens):
        params = SamplingParams(temperature=0, max_tokens=output_tokens, ignore_eos=True)
        return [completion.output_tokens for completion in llm.generate(prompts, params)]

    with LLM(folder, device=device, preset="offline") as llm:
        yield generate


@contextmanager
def transformers_generate(folder: Path, device: str):
    def generate(prompts, output_tokens):
        tokens = torch.tensor(prompts, device=device)
        output = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=output_tokens,
            do_sample=False,
        )
        return [len(answer) for answer in output[:, tokens.shape[1] :].tolist()]

    model = load_reference(folder, device)
    yield generate


@contextmanager
def transformers_continuous(folder: Path, device: str):
    """One manager serves every run, so that its set-up is not timed."""

    def generate(prompts, output_tokens):
        manager.add_requests(inputs=prompts, max_new_tokens=output_tokens)
        lengths = []
        while len(lengths) < len(prompts) and manager.is_running():
            if (result := manager.get_result(timeout=1)) and result.is_finished():
                lengths.append(len(result.generated_tokens))
        return lengths

    config = GenerationConfig(do_sample=False, eos_token_id=_NO_TOKEN)
    model = load_reference(folder, device)
    with model.continuous_batching_context_manager(generation_config=config) as manager:
        yield generate


@contextmanager
def vllm(folder: Path, device: str):
    import vllm

    def generate(prompts, output_tokens):
        params = vllm.SamplingParams(
            temperature=0, max_tokens=output_tokens, ignore_eos=True, detokenize=False
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = llm.generate(requests, params, use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in results]

    llm = vllm.LLM(str(folder), dtype="bfloat16", skip_tokenizer_init=True)
    yield generate


ENGINES = {
    "Paceline": paceline,
    "transformers generate": transformers_generate,
    "transformers continuous": transformers_continuous,
    "vLLM": vllm,
}
