import json

import pytest

from benchmarks.harness.client import parse

HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 4}}


def chunk(event):
    data = f"data: {json.dumps(event)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


def says(**delta):
    return chunk({"choices": [{"delta": delta}]})


def test_times_come_from_content_and_counts_from_usage():
    last = says(content=" d")
    reply = parse(
        1.0,
        [
            (1.1, HEAD + says(role="assistant", content="")),
            (1.5, says(content="a b c") + last[:20]),
            (1.75, last[20:] + chunk(USAGE) + b"0\r\n\r\n"),
        ],
    )
    assert (reply.error, reply.text) == (None, "a b c d")
    assert (reply.ttft, reply.gaps, reply.end) == (0.5, [0.25], 1.75)
    assert (reply.prompt_tokens, reply.output_tokens) == (7, 4)


@pytest.mark.parametrize(
    ("response", "error"),
    [
        (HEAD + says(content="a") + chunk({"error": {"message": "broke"}}), "broke"),
        (HEAD + says(content="a"), "the stream ended without usage"),
        (b"HTTP/1.1 429 No\r\nContent-Length: 4\r\n\r\nfull", "HTTP 429: full"),
    ],
)
def test_a_reply_that_is_not_whole_has_failed(response, error):
    assert parse(0.0, [(1.0, response)]).error == error
