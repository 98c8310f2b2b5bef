"""Puts a model's parts together."""

import os
from dataclasses import dataclass
from pathlib import Path

from paceline.errors import PacelineError
from paceline.models import files
from paceline.models.checkpoint import Checkpoint, open_checkpoint
from paceline.models.description import ModelDescription, read_description
from paceline.models.hub import find_folder
from paceline.models.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Model:
    name: str  # the id or folder, as it was given
    folder: Path
    description: ModelDescription
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    end_tokens: frozenset[int]


def load_model(id_or_folder: str | os.PathLike[str]) -> Model:
    """Find or download a model, and check it. The weights stay on disk until they are read."""
    name = os.fspath(id_or_folder)
    folder = find_folder(name)
    names = files.names_in(folder)
    files.require(files.CONFIG, names, name)
    description = read_description(folder / files.CONFIG, name)
    checkpoint = open_checkpoint(folder / files.weights_entry(names, name), description, name)
    files.require(files.TOKENIZER, names, name)
    tokenizer = Tokenizer(folder, description.vocab_size)
    return Model(name, folder, description, checkpoint, tokenizer, _end_tokens(folder, tokenizer))


def _end_tokens(folder: Path, tokenizer: Tokenizer) -> frozenset[int]:
    """All three places count: chat models often name the end of a turn in only one of them."""
    tokens = set() if tokenizer.end_token is None else {tokenizer.end_token}
    for path in (folder / files.CONFIG, folder / files.GENERATION_CONFIG):
        given = files.read_json(path, optional=True).get("eos_token_id")
        for token in given if isinstance(given, list) else [given]:
            if type(token) is int:
                tokens.add(token)
            elif token is not None:
                raise PacelineError(f"eos_token_id in {path} must hold token ids, not {token!r}")
    return frozenset(tokens)
