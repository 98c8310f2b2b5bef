"""Puts a model's parts together."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from paceline.models.description import ModelDescription
from paceline.models.sources.folder import FolderSource
from paceline.models.sources.hub import Check, find_folder
from paceline.models.sources.identity import Identity
from paceline.models.sources.source import Source
from paceline.models.tokenizer import Tokenizer
from paceline.models.weights.checkpoint import Checkpoint


@dataclass(frozen=True, slots=True)
class Model:
    name: str  # the id or folder, as it was given
    folder: Path
    identity: Identity
    description: ModelDescription
    checkpoint: Checkpoint  # a runner reads it once, within `identity.unchanged()`
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    sampling_defaults: Mapping[str, float]  # by the names that a request uses


def load_model(id_or_folder: str | os.PathLike[str], before_download: Check | None = None) -> Model:
    """Find or download a model, and check it. The weights stay on disk until they are read."""
    name = os.fspath(id_or_folder)
    source = open_source(name, before_download)
    with source.identity.unchanged():
        description = source.description()
        checkpoint = source.checkpoint(description)
        tokenizer = Tokenizer(source.vocabulary(), description.vocab_size)
        ends = frozenset(t for t in (*source.end_tokens(), tokenizer.end_token) if t is not None)
        defaults = source.sampling_defaults()
    return Model(
        name, source.folder, source.identity, description, checkpoint, tokenizer, ends, defaults
    )


def open_source(model: str, before_download: Check | None = None) -> Source:
    return FolderSource(model, find_folder(model, before_download))
