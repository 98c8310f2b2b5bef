"""Puts a model's parts together."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from paceline.models import files
from paceline.models.description import ModelDescription
from paceline.models.families import read_description
from paceline.models.generation import read_end_tokens, read_sampling_defaults
from paceline.models.hub import Check, find_folder
from paceline.models.identity import Identity
from paceline.models.tokenizer import Tokenizer
from paceline.models.weights.checkpoint import Checkpoint, open_checkpoint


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
    folder = find_folder(name, before_download)
    identity = Identity(name, folder)
    with identity.unchanged():
        description = read_description(folder / files.CONFIG, name)
        config = files.read_json(folder / files.CONFIG)
        checkpoint = open_checkpoint(identity.weight_files, config, description, name)
        files.require(files.TOKENIZER, files.names_in(folder), name)
        tokenizer = Tokenizer(folder, description.vocab_size)
        end_tokens = read_end_tokens(folder, tokenizer.end_token)
        defaults = read_sampling_defaults(folder)
    return Model(name, folder, identity, description, checkpoint, tokenizer, end_tokens, defaults)
