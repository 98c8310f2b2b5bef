"""Bounds a request's logprobs. Choices, tokens and alternatives multiply, and all are kept."""

import sys

from paceline.engine.inputs.submission import Submission
from paceline.errors import InvalidRequest

MAX_LOGPROBS_IN_ALL = 2**21


def max_answer_tokens(submission: Submission, max_model_len: int) -> int:
    """The most tokens that each of its answers may have, the context aside.

    A `max_tokens` beyond the context means "as many as fit", so it is cut to the limit. A smaller
    one is a real request, so it is honoured or refused.
    """
    params, left = submission.params, MAX_LOGPROBS_IN_ALL
    wanted = params.max_tokens or sys.maxsize
    if params.prompt_logprobs is not None:
        left -= params.n * submission.prompt_tokens * (1 + params.prompt_logprobs)
    tokens = wanted if left >= 0 else 0
    if params.logprobs is not None:
        tokens = min(tokens, left // (submission.sequences * (1 + params.logprobs)))
    least = wanted if wanted < max_model_len else max(params.min_tokens, 1)
    if tokens < min(least, max_model_len):
        raise InvalidRequest(
            f"the reply could have over {MAX_LOGPROBS_IN_ALL} logprobs; ask for fewer choices, "
            "prompts, tokens or alternatives",
            "logprobs",
        )
    return tokens
