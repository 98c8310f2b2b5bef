"""What a model is loaded from: a folder as transformers saves it, or a GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from paceline.constraints import Probability, RepetitionPenalty, Temperature, TopK
from paceline.models.description import ModelDescription
from paceline.models.sources.identity import Identity
from paceline.models.weights.checkpoint import Checkpoint

SAMPLING_DEFAULTS: Mapping[str, Any] = {
    "temperature": Temperature,
    "top_k": TopK,
    "top_p": Probability,
    "min_p": Probability,
    "repetition_penalty": RepetitionPenalty,
}
"""The keys of a request for which a model may name a value, and their ranges."""


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """What a tokenizer is made from."""

    path: Path  # for errors
    backend: tokenizers.Tokenizer
    named_tokens: Mapping[str, str]  # the spellings of `bos_token`, `eos_token` and the like
    templates: Mapping[str, str]  # by name; most models have only "default"


class Source(Protocol):
    """Making one only takes its identity. Read the rest within `identity.unchanged()`."""

    folder: Path
    identity: Identity

    def description(self) -> ModelDescription: ...

    def checkpoint(self, description: ModelDescription) -> Checkpoint: ...

    def vocabulary(self) -> Vocabulary: ...

    def end_tokens(self) -> set[int]:
        """Those besides the vocabulary's `eos_token`."""

    def sampling_defaults(self) -> dict[str, float]:
        """The values that the model's makers name, for requests that leave them out."""
