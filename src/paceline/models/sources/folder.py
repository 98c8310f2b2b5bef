"""A model in a folder, as transformers saves it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from paceline.constraints import checked
from paceline.errors import PacelineError
from paceline.models import files
from paceline.models.sources.decision_config import read_decision_config
from paceline.models.sources.identity import Identity
from paceline.models.sources.modules import read_description
from paceline.models.sources.source import SAMPLING_DEFAULTS, Source, Vocabulary
from paceline.models.weights.checkpoint import open_checkpoint, with_stored_types


def read_folder(model: str, folder: Path) -> Source:
    # All the versions of a hub id have one origin, so a new one replaces the old in the cache.
    origin = folder if os.path.isdir(os.path.expanduser(model)) else folder.parent
    identity = Identity.of_folder(model, origin, folder)
    with identity.unchanged():
        description = read_description(folder, model)
        config = files.read_json(folder / files.CONFIG)
        checkpoint = open_checkpoint(identity.weight_files, config, description, model)
        files.require(files.TOKENIZER, files.names_in(folder), model)
        vocabulary = _read_vocabulary(folder)
        ends, defaults = _read_end_tokens(folder), _read_sampling_defaults(folder)
        decisions = read_decision_config(folder)
    description = with_stored_types(description, checkpoint)
    return Source(folder, identity, description, checkpoint, vocabulary, ends, defaults, decisions)


def _read_vocabulary(folder: Path) -> Vocabulary:
    config = files.read_json(folder / files.TOKENIZER_CONFIG, optional=True)
    named = _named_tokens(files.read_json(folder / files.SPECIAL_TOKENS, optional=True))
    named |= _named_tokens(config)
    path = folder / files.TOKENIZER
    return Vocabulary(path, _load_backend(path), named, _read_templates(folder, config))


def _read_end_tokens(folder: Path) -> set[int]:
    """Every place counts: chat models often name the end of a turn in only one of them."""
    tokens = set()
    for path in (folder / files.CONFIG, folder / files.GENERATION_CONFIG):
        for token in _end_tokens_in(files.read_json(path, optional=True)):
            if type(token) is int:
                tokens.add(token)
            elif token is not None:
                raise PacelineError(f"eos_token_id in {path} must hold token ids, not {token!r}")
    return tokens


def _end_tokens_in(config: Mapping[str, Any]) -> list[object]:
    """A multimodal config may name them for its text model alone."""
    given, text = config.get("eos_token_id"), config.get("text_config")
    own = given if isinstance(given, list) else [given]
    return own + (_end_tokens_in(text) if isinstance(text, dict) else [])


def _read_sampling_defaults(folder: Path) -> dict[str, float]:
    path = folder / files.GENERATION_CONFIG
    config = files.read_json(path, optional=True)
    defaults = {
        key: checked(f"{key} in {path}", kind, config[key])
        for key, kind in SAMPLING_DEFAULTS.items()
        if config.get(key) is not None
    }
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def _read_templates(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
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
