"""llama.cpp through its low-level decode loop, which is faster for one client than its server."""

import time

import llama_cpp
import numpy as np

from benchmarks.speed.peers.worker import work


class LlamaCpp:
    def __init__(self, weights: str, threads: int, cache_tokens: int) -> None:
        self._llama = llama_cpp.Llama(
            weights,
            n_ctx=cache_tokens,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=True,
            verbose=False,
        )
        self._vocab_size = self._llama.n_vocab()

    def generate(self, prompts: list[list[int]], output_tokens: int, clients: int) -> list[dict]:
        if clients != 1:
            raise ValueError("this loop serves one client")
        return [self._answer(prompt, output_tokens) for prompt in prompts]

    def _answer(self, prompt: list[int], output_tokens: int) -> dict:
        context = self._llama.ctx
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        answer = {"start": time.perf_counter(), "tokens": [], "token_times": []}
        for _ in range(output_tokens):
            new = answer["tokens"][-1:] or prompt
            array = (llama_cpp.llama_token * len(new))(*new)
            if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(new))):
                raise RuntimeError("llama_decode failed")
            logits = llama_cpp.llama_get_logits_ith(context, -1)
            answer["tokens"].append(int(np.ctypeslib.as_array(logits, [self._vocab_size]).argmax()))
            answer["token_times"].append(time.perf_counter())
        return answer


if __name__ == "__main__":
    work(LlamaCpp)
