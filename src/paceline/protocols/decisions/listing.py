"""What clients of jev read from `/v1/models`."""

from datetime import UTC, datetime

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12


class ListedModel(TypedDict):
    name: str
    description: str
    release_date: str


def model_cards(name: str, started: float) -> list[ListedModel]:
    """The served name and its alias. Both are dated by the server's launch, in Unix time."""
    day = datetime.fromtimestamp(started, UTC).date().isoformat()
    descriptions = {"jev-latest": f"Another name for {name}.", name: "The model that is served."}
    return [
        {"name": each, "description": description, "release_date": day}
        for each, description in reversed(descriptions.items())
    ]
