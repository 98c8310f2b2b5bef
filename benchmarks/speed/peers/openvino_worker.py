"""OpenVINO GenAI's continuous batching, stepped in process: a line of JSON in, and one out.

A job has `prompts`, `output_tokens` and `clients`. Each answer has its `start`, its `tokens` and
their `token_times`. Between jobs the process is blocked on its input, and uses no CPU. It runs in
OpenVINO's own environment, and so imports nothing from Paceline.
"""

import itertools
import json
import os
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai

_BLOCK_TOKENS = 32  # on the CPU


class OpenVino:
    def __init__(
        self, weights: str, threads: int, cache_tokens: int, batch_tokens: int, cache_type: str
    ) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = batch_tokens
        scheduler.num_kv_blocks = cache_tokens // _BLOCK_TOKENS  # so it never stops to grow it
        scheduler.enable_prefix_caching = False  # the prompts share nothing, so it would only cost
        properties = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": cache_type}
        self._pipeline = genai.ContinuousBatchingPipeline(weights, scheduler, "CPU", properties)
        self._ids = itertools.count()

    def generate(self, prompts: list[list[int]], output_tokens: int, clients: int) -> list[dict]:
        greedy = genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True)
        answers, running = [], []
        while running or len(answers) < len(prompts):
            while len(running) < clients and len(answers) < len(prompts):
                ids = openvino.Tensor(np.array([prompts[len(answers)]], np.int64))
                answers.append({"start": time.perf_counter(), "tokens": [], "token_times": []})
                handle = self._pipeline.add_request(next(self._ids), ids, greedy)
                running.append((handle, answers[-1]))
            self._pipeline.step()
            now = time.perf_counter()
            for handle, answer in running:
                while handle.can_read():
                    for output in handle.read().values():
                        answer["tokens"] += output.generated_ids
                        answer["token_times"] += [now] * len(output.generated_ids)
            running = [r for r in running if r[0].get_status() == genai.GenerationStatus.RUNNING]
        return answers


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a native library prints must not get among the answers
    engine = OpenVino(sys.argv[1], **json.loads(sys.argv[2]))
    for line in sys.stdin:
        print(json.dumps(engine.generate(**json.loads(line))), file=answers, flush=True)
