"""The loop of a peer's process: a line of JSON in, the load run in process, a line of JSON out.

A job has `prompts`, `output_tokens` and `clients`. Each answer has its `start`, its `tokens` and
their `token_times`. Between jobs the process is blocked on its input, and uses no CPU.
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any


def work(engine: Callable[..., Any]) -> None:
    """Load `engine(weights, **settings)` from the command line, and run jobs until input ends."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a native library prints must not get among the answers
    loaded = engine(sys.argv[1], **json.loads(sys.argv[2]))
    for line in sys.stdin:
        print(json.dumps(loaded.generate(**json.loads(line))), file=answers, flush=True)
