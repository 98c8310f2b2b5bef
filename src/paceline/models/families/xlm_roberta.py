"""XLM-RoBERTa and RoBERTa: BERT, with positions that are counted on from the padding token's id."""

from paceline.models.config import Config
from paceline.models.description import ModelDescription
from paceline.models.families import bert

ARCHITECTURES = tuple(
    name.replace("Bert", own) for own in ("XLMRoberta", "Roberta") for name in bert.ARCHITECTURES
)
DEFAULTS = bert.DEFAULTS | {"pad_token_id": 1}


def describe(config: Config) -> ModelDescription:
    classifier = "classifier.dense", "classifier.out_proj"
    return bert.encoder(config, classifier, config.count_or_zero("pad_token_id"))
