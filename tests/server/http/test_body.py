import gzip
import json
import tracemalloc
import zlib

import pytest

from paceline.server.http.body import MAX_BODY_BYTES, zstd

PATH = "/v1/completions"
BODY = json.dumps({"prompt": "one, two,", "max_tokens": 1, "temperature": 0}).encode()
PACK = {"zstd": zstd.compress, "gzip": gzip.compress, "deflate": zlib.compress}

each_encoding = pytest.mark.parametrize("encoding", PACK)


def post(server, packed, encoding):
    return server.http.post(PATH, content=packed, headers={"Content-Encoding": encoding})


@each_encoding
def test_a_compressed_body_is_served_whole_or_in_frames(server, encoding):
    pack = PACK[encoding]
    for packed in (pack(BODY), pack(BODY[:9]) + pack(BODY[9:]), pack(BODY.ljust(MAX_BODY_BYTES))):
        assert post(server, packed, encoding.upper()).json()["choices"][0]["text"] == " three"


@each_encoding
def test_the_limit_holds_after_decompression(serve, tiny_model, encoding):
    server, pack = serve(tiny_model()), PACK[encoding]
    bodies = [pack(bytes(MAX_BODY_BYTES + 1)), pack(bytes(50 * 2**20)), pack(bytes(2**20)) * 50]
    tracemalloc.start()
    statuses = [post(server, packed, encoding).status_code for packed in bodies]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert statuses == [413] * 3
    assert peak_bytes < 30 * 2**20


@each_encoding
def test_damaged_data_is_a_400_that_names_the_encoding(server, encoding):
    packed = PACK[encoding](BODY)
    for damaged in (BODY, b"", packed[:-3], packed + b"rubbish", PACK[encoding](b"") * 10_000):
        reply = post(server, damaged, encoding)
        assert reply.status_code == 400
        assert encoding in reply.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["br", "gzip, zstd"])
def test_another_encoding_is_told_which_are_taken(server, encoding):
    reply = post(server, BODY, encoding)
    assert (reply.status_code, reply.headers["accept-encoding"]) == (415, "zstd, gzip, deflate")
