"""Tokens and logprobs are the same to the last bit, whatever else the server is doing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

TOPICS = ("the sea", "a fox", "winter", "old maps", "a bakery", "the moon", "trains", "a garden")
CALLS = [
    {
        "messages": [{"role": "user", "content": f"Write a story about {topic}." + " Go on." * at}],
        **({"temperature": 0.9, "top_p": 0.95, "seed": at} if at % 2 else {"temperature": 0}),
        **({"frequency_penalty": 0.5} if at % 4 == 3 else {}),
    }
    for at, topic in enumerate(TOPICS)
]


def ask(server, call):
    return server.openai.chat.completions.create(
        model="lab",
        max_tokens=20,
        logprobs=True,
        top_logprobs=3,
        extra_body={"ignore_eos": True},
        **call,
    )


def together(server):
    """Every call is queued before a second step runs, so the batch is as full as it can be."""
    server.gate.hold()
    with ThreadPoolExecutor(len(CALLS)) as pool:
        replies = pool.map(lambda call: ask(server, call), CALLS)
        server.wait_for("requests_open", len(CALLS))
        server.gate.allow()
        return list(replies)


def answers(replies):
    return [reply.choices[0].model_dump() for reply in replies]


@pytest.fixture(scope="module")
def alone(server):
    return answers(ask(server, call) for call in CALLS)


def test_in_a_full_batch_and_then_on_a_cache_hit(serve, smol, alone):
    server = serve(smol.name, threads=2, max_num_seqs=len(CALLS))
    assert answers(together(server)) == alone
    assert max(map(len, server.gate.steps)) == len(CALLS)

    again = together(server)
    assert all(reply.usage.prompt_tokens_details.cached_tokens >= 32 for reply in again)
    assert answers(again) == alone

    siblings = ask(server, {**CALLS[1], "n": 3})
    assert answers([siblings]) == [alone[1]]


@pytest.mark.parametrize(("chunk", "threads"), [(7, 2), (33, 1)])
def test_at_any_chunk_size_and_thread_count(serve, smol, alone, chunk, threads):
    server = serve(smol.name, max_num_batched_tokens=chunk, threads=threads, prefix_cache=False)
    assert answers(together(server)) == alone
    assert max(sum(count for _, count in step) for step in server.gate.steps) <= chunk


def test_after_preemption(serve, smol, alone):
    replies = together(serve(smol.name, kv_cache_tokens=160, policy="continuous"))
    assert sum(reply.timing["preemptions"] for reply in replies) > 0
    assert answers(replies) == alone
