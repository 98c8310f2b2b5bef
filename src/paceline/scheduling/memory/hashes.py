"""The prefix cache's keys. Each names all the tokens up to some point, and who may share them."""

from array import array
from hashlib import blake2b

from paceline.records import BLOCK_TOKENS
from paceline.scheduling.request import Sequence


def cacheable(sequence: Sequence, tokens: int) -> int:
    """How many of its first `tokens` may be shared."""
    request = sequence.request
    if request.cacheable_tokens is None:
        return tokens
    return min(tokens, max(request.cacheable_tokens, request.shared_tokens))


def reusable_blocks(sequence: Sequence) -> int:
    """The cache holds no logits, so the last token is always computed, and a scored prompt too."""
    if sequence.prompt_logprobs is not None:
        return 0
    return cacheable(sequence, sequence.length - 1) // BLOCK_TOKENS


def block_hash(sequence: Sequence, index: int) -> bytes:
    hashes = sequence.block_hashes
    while len(hashes) <= index:
        hashes.append(_hash(sequence, len(hashes), BLOCK_TOKENS))
    return hashes[index]


def tail_hash(sequence: Sequence) -> bytes:
    """Of the partly filled block in which the start that it shares with its siblings ends."""
    return _hash(sequence, *divmod(sequence.request.shared_tokens, BLOCK_TOKENS))


def _hash(sequence: Sequence, index: int, count: int) -> bytes:
    """Of everything up to the first `count` tokens of block `index`.

    The hash is cryptographic, because a collision would give one client another's context.
    """
    start = index * BLOCK_TOKENS
    before = block_hash(sequence, index - 1) if index else bytes(16)
    tokens = array("q", (sequence.tokens or sequence.prompt)[start : start + count])
    owner = repr(sequence.request.scope.owner(start + count)).encode()
    return blake2b(before + owner + tokens.tobytes(), digest_size=16).digest()
