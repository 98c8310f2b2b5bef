"""What clients of jev read from `/v1/models` and `/health`."""

import hashlib
import re
from datetime import UTC, datetime
from pathlib import Path

from typing_extensions import TypedDict  # pydantic cannot read the standard one before Python 3.12

from paceline.models import files

_SMALL_FILES = (files.CONFIG, files.TOKENIZER, files.TOKENIZER_CONFIG, files.CHAT_TEMPLATE)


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


def file_hashes(folder: Path) -> dict[str, str]:
    """The SHA-256 of each file that a decision depends on, sorted by name. It can take seconds."""
    entry = folder / files.weights_entry(files.names_in(folder), str(folder))
    small = [folder / name for name in _SMALL_FILES if (folder / name).exists()]
    return {path.name: _sha256(path) for path in sorted(small + files.weight_files(entry))}


def fingerprint(hashes: dict[str, str]) -> str:
    """One hash for them all: that of what `sha256sum` prints for these files."""
    listing = "".join(f"{digest}  {name}\n" for name, digest in hashes.items())
    return hashlib.sha256(listing.encode()).hexdigest()


def _sha256(path: Path) -> str:
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name  # Hugging Face's cache names a large file by its hash
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
