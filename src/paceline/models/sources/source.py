"""What a model is loaded from: a folder as transformers saves it, or a GGUF file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from paceline.constraints import Probability, RepetitionPenalty, Temperature, TopK
from paceline.models.description import ModelDescription
from paceline.models.sources.decision_config import DecisionConfig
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


@dataclass(frozen=True, slots=True)
class Source:
    folder: Path  # that holds the files
    identity: Identity
    description: ModelDescription
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    end_tokens: set[int]  # besides the vocabulary's `eos_token`
    sampling_defaults: dict[str, float]
    decision_config: DecisionConfig | None = None
