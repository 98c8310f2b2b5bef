"""The files of a model's folder, and how the small ones are read."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from paceline.errors import PacelineError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
DECISION_CONFIG = "decision.json"
DECISION_TEMPLATE = "decision_template.jinja"
MODULES = "modules.json"  # these three are those of sentence-transformers
TRANSFORMER_MODULE = "sentence_bert_config.json"
PIPELINE_CONFIG = "config_sentence_transformers.json"
POOLING_CONFIGS = (MODULES, TRANSFORMER_MODULE, PIPELINE_CONFIG)
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"


@contextmanager
def opened(path: Path) -> Iterator[FileIO]:
    try:
        with path.open("rb", buffering=0) as file:
            yield file
    except FileNotFoundError:
        raise PacelineError(f"{path} is missing; copy or download it again") from None
    except OSError as error:
        raise PacelineError(f"cannot read {path}: {error.strerror}") from None


def damaged(path: Path, how: str) -> PacelineError:
    # In the hub's cache the name is a link, and deleting only that would bring the fault back.
    stored = os.path.realpath(path)
    return PacelineError(f"{path.name} {how}; delete {stored} and download it again")


def read_bytes(path: Path) -> bytes:
    with opened(path) as file:
        return file.readall()


def read_text(path: Path) -> str:
    """Read UTF-8, or what a Windows editor made of it: a byte-order mark, or UTF-16."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise PacelineError(f"{path} is not Unicode text; save it as UTF-8") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Read a JSON object. An optional file that is absent reads as an empty one."""
    if optional and not path.exists():
        return {}
    if not isinstance(value := _parsed(path), dict):
        raise PacelineError(f"{path} must hold a JSON object")
    return value


def read_json_list(path: Path) -> list[Any]:
    if not isinstance(value := _parsed(path), list):
        raise PacelineError(f"{path} must hold a JSON list")
    return value


def _parsed(path: Path) -> object:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise PacelineError(f"{path} is not valid JSON: {error}") from None


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise PacelineError(f"cannot read {folder}: {error.strerror}") from None


def require(name: str, names: Collection[str], model: str) -> None:
    """Refuse a folder or a repository whose file `names` lack `name`."""
    if name not in names:
        raise PacelineError(f"{model} has no {name}; use a model as transformers saves it")


def weights_entry(names: Collection[str], model: str) -> str:
    """Among a model's file names, the one that holds the weights or lists their shards."""
    for name in (WEIGHTS, WEIGHTS_INDEX):
        if name in names:
            return name
    if any(name.endswith((".bin", ".pt", ".pth")) for name in names):
        raise PacelineError(
            f"{model} has only pickled weights, which can run code when they are loaded; "
            "use a safetensors copy of it"
        )
    raise PacelineError(f"{model} has no {WEIGHTS}; use a model with safetensors weights")


def names_of(weights: list[Path]) -> list[str]:
    """Within the model's folder, which holds the first. A Dense module's lie in one of its own."""
    return [str(path.relative_to(weights[0].parent)) for path in weights]


def weight_files(entry: Path) -> list[Path]:
    """The safetensors files that a `weights_entry` stands for."""
    if entry.name == WEIGHTS:
        return [entry]
    shards = read_json(entry).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise PacelineError(f"{entry} has no weight_map")
    for name in shards.values():
        # The index comes from a stranger, and must not send us outside the model's folder.
        if not isinstance(name, str) or Path(name).name != name or not name.endswith("safetensors"):
            raise PacelineError(f"{entry} names {name!r}, which is no safetensors file beside it")
    return [entry.with_name(name) for name in sorted(set(shards.values()))]
