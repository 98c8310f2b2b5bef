"""What a model's name stands for: a folder or a GGUF file, on the disk or on the hub."""

import os
import re
from pathlib import Path

from paceline.errors import PacelineError
from paceline.models import files
from paceline.models.gguf.names import models_among
from paceline.models.sources import hub

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\S+)", re.ASCII)


def locate(model: str, before_download: hub.Check | None = None) -> Path:
    """A folder as transformers saves it, or a GGUF file. What is on the disk wins."""
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        return _in_folder(path, model)
    if os.path.isfile(path):
        if not _is_gguf(path):
            raise PacelineError(
                f"{model} is a file; give the folder that holds {files.CONFIG}, or a GGUF file"
            )
        return path
    if tagged := _HUB_GGUF.fullmatch(model):
        return hub.find_gguf(tagged[1], tagged[2], before_download)
    if path.suffix.lower() == ".gguf":
        raise PacelineError(f"there is no file {model}; for one on the hub, give owner/name:Q4_K_M")
    if not _HUB_ID.fullmatch(model):
        raise PacelineError(
            f"{model!r} is neither a folder nor a Hugging Face id like owner/name, "
            "or owner/name:Q4_K_M for a GGUF file"
        )
    return hub.find_folder(model, before_download)


def _in_folder(folder: Path, model: str) -> Path:
    names = files.names_in(folder)
    if {files.WEIGHTS, files.WEIGHTS_INDEX} & {*names} or not (ggufs := models_among(names)):
        return folder
    if len(ggufs) > 1:
        raise PacelineError(f"{model} holds several GGUF files; give one of {', '.join(ggufs)}")
    return folder / ggufs[0]


def _is_gguf(path: Path) -> bool:
    """Ollama keeps them under names without an ending."""
    with files.opened(path) as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
