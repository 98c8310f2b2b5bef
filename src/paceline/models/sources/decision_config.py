"""How a model that was trained for decisions is to be asked, as transformers defines it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from paceline.errors import PacelineError
from paceline.models import files


@dataclass(frozen=True, slots=True)
class DecisionConfig:
    """The keys of `decision.json`. Like transformers, it ignores any others."""

    labels: dict[str, list[str]] = field(default_factory=dict)  # a token for each option
    temperature: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = field(
        default_factory=dict
    )
    chat_template: str | None = None
    noul_options: (
        tuple[Literal["true"], Literal["false"]] | tuple[Literal["false"], Literal["true"]]
    ) = ("true", "false")
    adapter: str | None = None  # a folder with a LoRA


def read_decision_config(folder: Path) -> DecisionConfig | None:
    """None for a model with neither file, which is most."""
    path, template = folder / files.DECISION_CONFIG, folder / files.DECISION_TEMPLATE
    if not (path.exists() or template.exists()):
        return None
    given = files.read_json(path, optional=True)
    if template.exists():
        given["chat_template"] = files.read_text(template)
    try:
        return TypeAdapter(DecisionConfig).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise PacelineError(f"{first['loc'][0]} in {path} is wrong: {first['msg']}") from None
