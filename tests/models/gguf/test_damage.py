"""A cut, damaged or absurd file gets one clear line, at once and in little memory."""

import random
import struct
import tracemalloc
from contextlib import suppress

import pytest

from paceline.errors import PacelineError
from paceline.models import load_model
from paceline.models.gguf import header, vocabulary

HUGE = struct.pack("<Q", 2**62)
EXTREMES = [0, 1, 2, 3, 8, 9, 12, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]


def after(marker, skipped, new):
    """Overwrites the bytes that begin `skipped` bytes after the first `marker`."""

    def damage(data):
        at = data.index(marker) + len(marker) + skipped
        return data[:at] + new + data[at + len(new) :]

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is cut off after 0 bytes; delete"),
        (lambda data: data[:2000], "is cut off after 2,000 bytes; delete"),
        (lambda data: data[:-1], "is cut off after"),
        (lambda data: b"<html>Not found</html>", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "run `git lfs pull`"),
        (after(b"GGUF", 0, b"\1"), "is of GGUF version 1, and only 2 and 3"),
        (after(b"GGUF", 0, b"\0\0\0\3"), "is for big-endian machines"),
        (after(b"GGUF", 4, HUGE), "tensors, and the limit is 16,384"),
        (after(b"GGUF", 12, HUGE), "metadata keys, and the limit is 16,384"),
        (after(b"GGUF", 20, HUGE), "bytes for a name"),
        (after(b"general.architecture", 0, b"\x63"), "the unknown type 99"),
        (after(b"general.architecture", 4, HUGE), "more than the limit of 64 MiB"),
        (after(b"ggml.tokens", 8, HUGE), "more strings than the limit"),
        (after(b"ggml.tokens", 16, HUGE), "more than the limit of 64 MiB"),
        (after(b"ggml.token_type", 8, HUGE), "more than the limit of 64 MiB"),
        (after(b"ggml.token_type", 4, b"\x09"), "the unknown type 9"),  # an array of arrays
        (after(b"token_embd.weight", 0, b"\x09"), "gives token_embd.weight 9 dimensions"),
        (after(b"token_embd.weight", 4, bytes(8)), "the shape [320, 0]"),
        (after(b"token_embd.weight", 4, HUGE), "is cut off after"),
        (after(b"token_embd.weight", 20, b"\x0c"), "the shape [320, 64] in Q4_K"),
        (after(b"token_embd.weight", 20, b"\x63"), "in ggml's type 99, which is not supported"),
        (after(b"token_embd.weight", 20, b"\x1a"), "token_embd.weight is I32, which is not"),
        (after(b"token_embd.weight", 24, bytes(8)), "has a wrong offset"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "blk.0.ffn_up.weight twice"),
        (lambda data: data.replace(b"llama", b"ll\n\x1ba", 1), r'is "ll\n\x1ba"'),
    ],
)
def test_a_damaged_header(file, path, refusal, damage, message):
    path.write_bytes(damage(file.write(path).read_bytes()))
    tracemalloc.start()
    try:
        assert message in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


def test_a_header_that_takes_several_reads(file, path, monkeypatch):
    expected = load_model(file.write(path))
    monkeypatch.setattr(header, "_READ_BYTES", 7)
    assert load_model(path).identity.job_digests == expected.identity.job_digests


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_VOCABULARY_TOKENS", 100, "261 tokens, and the limit is 100"),
        ("MAX_MERGES", 0, "1 merges, and the limit is 0"),
        ("MAX_TOKEN_BYTES", 12, "13 bytes in a token"),
        ("MAX_VOCABULARY_BYTES", 100, "bytes of tokens"),
        ("MAX_ADDED_TOKENS_BYTES", 30, "35 bytes of added tokens"),
    ],
)
def test_limits_of_a_vocabulary(file, path, refusal, monkeypatch, limit, value, message):
    monkeypatch.setattr(vocabulary, limit, value)
    assert message in refusal(file.write(path))


def mutated(data, chance):
    """Bytes are changed at random. So are whole numbers, after a name, where they mean most."""
    data, end = bytearray(data), data.rindex(b".weight") + 60
    for _ in range(chance.choice([1, 1, 2, 4])):
        at = chance.randrange(end)
        if chance.random() < 0.3:
            data[at] = chance.randrange(256)
            continue
        name = data.find(b".", at, end)
        at = name + next(n for n, byte in enumerate(data[name:end] + b"\0") if byte < 32)
        at, size = at + chance.choice([0, 4, 4, 4, 8, 12, 20]), chance.choice([1, 4, 4, 8])
        data[at : at + size] = chance.choice(EXTREMES).to_bytes(8, "little")[:size]
    return data


def loads(path):
    with suppress(PacelineError):
        model = load_model(path)
        model.checkpoint[model.description.output].read(slice(4))
        model.tokenizer.decode(model.tokenizer.encode("Hello, 世界 <|im_end|>"))
        return True
    return False


def test_any_damage_loads_or_is_explained(file, path):
    data, chance = file.write(path).read_bytes(), random.Random(0)
    outcomes = []
    for _ in range(300):
        path.write_bytes(mutated(data, chance))
        outcomes.append(loads(path))
    assert 0 < sum(outcomes) < 150
