"""A model in a GGUF file, or in several that are its parts."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.constraints import checked
from paceline.errors import PacelineError
from paceline.models.description import ModelDescription
from paceline.models.gguf.architectures import describe
from paceline.models.gguf.contents import Contents, read_contents
from paceline.models.gguf.names import parts_of
from paceline.models.gguf.vocabulary import (
    Tokens,
    read_end_tokens,
    read_merges,
    read_tokens,
    read_vocabulary,
)
from paceline.models.gguf.weights import find_weights
from paceline.models.sources.cache import remembered
from paceline.models.sources.identity import Identity
from paceline.models.sources.source import SAMPLING_DEFAULTS, Source
from paceline.models.weights.checkpoint import Checkpoint, with_stored_types

_CACHED_FROM_TOKENS = 100_000
_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}  # if they differ


def read_gguf(model: str, path: Path) -> Source:
    """`path` is any one of the parts."""
    paths = [path.with_name(name) for name in parts_of(path.name)]
    identity = Identity(model, paths[0], paths)
    with identity.unchanged():
        contents = read_contents(paths)
        identity.digest_with(contents.digest)
        description, checkpoint = read_weights(contents, model)
        with _refusing(model):
            tokens = read_tokens(contents)
            vocabulary = read_vocabulary(
                contents, tokens, _merges(contents, tokens, identity), paths[0]
            )
            ends, defaults = read_end_tokens(contents, tokens), _sampling_defaults(contents)
    return Source(path.parent, identity, description, checkpoint, vocabulary, ends, defaults)


def read_weights(contents: Contents, model: str) -> tuple[ModelDescription, Checkpoint]:
    with _refusing(model):
        architecture, description = describe(contents)
        checkpoint = find_weights(contents, architecture, description)
    return with_stored_types(description, checkpoint), checkpoint


def _merges(contents: Contents, tokens: Tokens, identity: Identity) -> list[str]:
    """Those of Gemma's vocabulary would add a second to every launch."""
    if len(tokens.spellings) < _CACHED_FROM_TOKENS:
        return read_merges(contents, tokens)
    path = identity.cache_folder() / f"merges-{contents.digest[:16].hex()}"
    return list(remembered(path, lambda: read_merges(contents, tokens)))


def _sampling_defaults(contents: Contents) -> dict[str, float]:
    defaults = {}
    for ours, kind in SAMPLING_DEFAULTS.items():
        key = f"general.sampling.{_SAMPLING_KEYS.get(ours, ours)}"
        if (value := contents.metadata.get(key)) is not None:
            if not isinstance(value, int | float):
                raise PacelineError(f"{key} must be a number")
            defaults[ours] = checked(key, kind, value)
    return defaults


@contextmanager
def _refusing(model: str) -> Iterator[None]:
    try:
        yield
    except PacelineError as error:
        raise PacelineError(f"cannot run {model}: {error}") from None
