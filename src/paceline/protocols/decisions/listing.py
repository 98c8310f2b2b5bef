"""What clients of jev read from `/v1/models`."""

from datetime import UTC, datetime

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.engine.engines import Engines


class ListedModel(TypedDict):
    name: str
    description: str
    release_date: str


def without_alias(engines: Engines, asked_for: str | None) -> str | None:
    """The model for a decision. jev's own names get the first that was trained for decisions."""
    if asked_for and not (asked_for.startswith("jev-") and asked_for not in engines.names):
        return asked_for
    return next((engine.name for engine in engines if engine.model.decision_config), None)


def model_cards(engines: Engines, started: float) -> list[ListedModel]:
    """The models that can decide, and the alias. All are dated by the launch, in Unix time."""
    day = datetime.fromtimestamp(started, UTC).date().isoformat()
    names = [engine.name for engine in engines if engine.model.task == "generate"]
    descriptions = dict.fromkeys(names, "The model that is served.")
    if names:
        usual = without_alias(engines, None) or names[0]
        descriptions.setdefault("jev-latest", f"Another name for {usual}.")
    return [
        {"name": each, "description": description, "release_date": day}
        for each, description in descriptions.items()
    ]
