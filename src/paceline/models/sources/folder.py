"""A model in a folder, as transformers saves it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from paceline.constraints import checked
from paceline.errors import PacelineError
from paceline.models import files
from paceline.models.description import ModelDescription
from paceline.models.families import read_description
from paceline.models.sources.identity import Identity
from paceline.models.sources.source import SAMPLING_DEFAULTS, Vocabulary
from paceline.models.weights.checkpoint import Checkpoint, open_checkpoint


class FolderSource:
    def __init__(self, model: str, folder: Path) -> None:
        self._model, self.folder = model, folder
        # All the versions of a hub id have one origin, so a new one replaces the old in the cache.
        origin = folder if os.path.isdir(os.path.expanduser(model)) else folder.parent
        self.identity = Identity.of_folder(model, origin, folder)

    def description(self) -> ModelDescription:
        return read_description(self.folder / files.CONFIG, self._model)

    def checkpoint(self, description: ModelDescription) -> Checkpoint:
        config = files.read_json(self.folder / files.CONFIG)
        return open_checkpoint(self.identity.weight_files, config, description, self._model)

    def vocabulary(self) -> Vocabulary:
        files.require(files.TOKENIZER, files.names_in(self.folder), self._model)
        path, config = self.folder / files.TOKENIZER, self._optional(files.TOKENIZER_CONFIG)
        named = _named_tokens(self._optional(files.SPECIAL_TOKENS)) | _named_tokens(config)
        return Vocabulary(path, _load_backend(path), named, read_templates(self.folder, config))

    def end_tokens(self) -> set[int]:
        """Every place counts: chat models often name the end of a turn in only one of them."""
        tokens = set()
        for name in (files.CONFIG, files.GENERATION_CONFIG):
            for token in _end_tokens_in(self._optional(name)):
                if type(token) is int:
                    tokens.add(token)
                elif token is not None:
                    raise PacelineError(
                        f"eos_token_id in {self.folder / name} must hold token ids, not {token!r}"
                    )
        return tokens

    def sampling_defaults(self) -> dict[str, float]:
        config = self._optional(files.GENERATION_CONFIG)
        defaults = {
            key: checked(f"{key} in {self.folder / files.GENERATION_CONFIG}", kind, config[key])
            for key, kind in SAMPLING_DEFAULTS.items()
            if config.get(key) is not None
        }
        if config.get("do_sample") is False:
            defaults["temperature"] = 0.0
        return defaults

    def _optional(self, name: str) -> dict[str, Any]:
        return files.read_json(self.folder / name, optional=True)


def read_templates(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """By name. A template in a file of its own wins over one in the tokenizer's config."""
    given = tokenizer_config.get("chat_template")
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    in_config = {
        str(entry.get("name")): entry["template"]
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("template"), str)
    }
    paths = {"default": folder / files.CHAT_TEMPLATE, "tool_use": folder / files.TOOL_TEMPLATE}
    in_files = {name: files.read_text(path) for name, path in paths.items() if path.exists()}
    return in_files if "default" in in_files else in_config | in_files


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, each given as its spelling or as an object."""
    spellings = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token")
    }
    return {key: text for key, text in spellings.items() if isinstance(text, str) and text}


def _load_backend(path: Path) -> tokenizers.Tokenizer:
    text = files.read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise PacelineError(f"{path} is not a valid tokenizer: {error}") from None
    # Left over from training, these would cut or pad prompts in silence.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _end_tokens_in(config: Mapping[str, Any]) -> list[object]:
    """A multimodal config may name them for its text model alone."""
    given, text = config.get("eos_token_id"), config.get("text_config")
    own = given if isinstance(given, list) else [given]
    return own + (_end_tokens_in(text) if isinstance(text, dict) else [])
