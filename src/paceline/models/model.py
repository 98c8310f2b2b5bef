"""Puts a model's parts together."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from paceline.errors import InvalidRequest
from paceline.models.description import ModelDescription, Task
from paceline.models.sources.decision_config import DecisionConfig
from paceline.models.sources.folder import read_folder
from paceline.models.sources.hub import Check
from paceline.models.sources.identity import Identity
from paceline.models.sources.location import locate
from paceline.models.sources.source import Source
from paceline.models.tokenizer import Tokenizer
from paceline.models.weights.checkpoint import Checkpoint

_PURPOSES = {"generate": "generate text", "embed": "embed texts", "rerank": "rerank documents"}


@dataclass(frozen=True, slots=True)
class Model:
    name: str  # the id, folder or file, as it was given
    folder: Path
    identity: Identity
    description: ModelDescription
    checkpoint: Checkpoint  # a runner reads it once, within `identity.unchanged()`
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    sampling_defaults: Mapping[str, float]  # by the names that a request uses
    decision_config: DecisionConfig | None = None  # if it was trained for decisions

    @property
    def task(self) -> Task:
        return self.description.task

    def require(self, task: Task) -> None:
        """Refuse a request that this model is not made for."""
        if task != self.task:
            raise InvalidRequest(
                f"{self.name} is a model to {_PURPOSES[self.task]}, and cannot {_PURPOSES[task]}",
                "model",
            )


def load_model(id_or_folder: str | os.PathLike[str], before_download: Check | None = None) -> Model:
    """Find or download a model, and check it. The weights stay on disk until they are read."""
    name = os.fspath(id_or_folder)
    source = _read(name, locate(name, before_download))
    tokenizer = Tokenizer(
        source.vocabulary, source.description.vocab_size, generates=not source.description.pooling
    )
    return Model(
        name,
        source.folder,
        source.identity,
        source.description,
        source.checkpoint,
        tokenizer,
        frozenset(t for t in (*source.end_tokens, tokenizer.end_token) if t is not None),
        source.sampling_defaults,
        source.decision_config,
    )


def _read(name: str, path: Path) -> Source:
    if path.is_dir():
        return read_folder(name, path)
    from paceline.models.gguf.source import read_gguf  # its library would slow other launches

    return read_gguf(name, path)
