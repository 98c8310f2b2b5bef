"""Finds a model's folder: as given, in the Hugging Face cache, or by downloading it there."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import constants  # takes milliseconds, unlike the rest of that package

from paceline.errors import PacelineError
from paceline.models import files
from paceline.models.description import ModelDescription
from paceline.models.families import read_description

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_REQUIRED = (files.CONFIG, files.TOKENIZER, files.TOKENIZER_CONFIG)
_OPTIONAL = (files.GENERATION_CONFIG, files.SPECIAL_TOKENS, files.CHAT_TEMPLATE)

Check = Callable[[ModelDescription], None]
"""Raises for a model that is not worth its download."""


def find_folder(model: str, before_download: Check | None = None) -> Path:
    """The folder that holds `model`. Only a missing file leads to a network call."""
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        return path
    if os.path.isfile(path):
        raise PacelineError(f"{model} is a file; give the folder that holds {files.CONFIG}")
    if not _HUB_ID.fullmatch(model):
        raise PacelineError(f"{model!r} is neither a folder nor a Hugging Face id like owner/name")
    return _cached_folder(model) or _download(model, before_download)


def _cached_folder(model: str) -> Path | None:
    """Follow the cache's documented layout: importing the hub's client would slow every launch."""
    repository = Path(constants.HF_HUB_CACHE, "models--" + model.replace("/", "--"))
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        entry = folder / files.weights_entry(files.names_in(folder), model)
    except (OSError, PacelineError):
        return None
    needed = [*(folder / name for name in _REQUIRED), entry]
    whole = all(map(Path.exists, needed)) and all(map(Path.exists, files.weight_files(entry)))
    return folder if whole else None


def _download(model: str, check: Check | None) -> Path:
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        return _fetch_files(model, check)
    except PacelineError:
        raise
    except Exception as error:  # the hub's HTTP library, and so its errors, differ by version
        raise PacelineError(_explain(error, model)) from error


def _fetch_files(model: str, check: Check | None) -> Path:
    from huggingface_hub import HfApi

    hub = HfApi()
    names = {file.rfilename for file in hub.model_info(model, timeout=30).siblings or []}
    files.require(files.CONFIG, names, model)
    # Whatever can be refused is refused before gigabytes are downloaded.
    config = Path(hub.hf_hub_download(model, files.CONFIG))
    description = read_description(config, model)
    if check:
        check(description)
    entry = files.weights_entry(names, model)
    for name in _REQUIRED:
        files.require(name, names, model)

    def fetch(name: str) -> Path:
        # A snapshot's folder is named after its commit, which keeps all files of one version.
        return Path(hub.hf_hub_download(model, name, revision=config.parent.name))

    # A file gets its name only once it is whole, and the optional ones come first. So when
    # `_cached_folder` finds what it needs, nothing else is missing, even after an interruption.
    for name in (*_OPTIONAL, *_REQUIRED):
        if name in names:
            fetch(name)
    for shard in files.weight_files(fetch(entry)):
        fetch(shard.name)
    return config.parent


def _explain(error: BaseException, model: str) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # the wrapper blames the connection, whatever went wrong
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{model} is gated; accept its terms at {constants.ENDPOINT}/{model}, "
            "then set HF_TOKEN or run `hf auth login`"
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{model} is neither a folder nor a model on Hugging Face; "
            "check the spelling, or set HF_TOKEN if it is private"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{model} is not fully downloaded; unset HF_HUB_OFFLINE, or give a folder"
    if isinstance(error, errors.HfHubHTTPError):
        return (
            f"cannot download {model}: {constants.ENDPOINT} answered "
            f"{error.response.status_code}; check the name and HF_TOKEN, or try again later"
        )
    if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError):
        return (
            f"cannot store {model} in {constants.HF_HUB_CACHE}: {error.strerror}; "
            "set HF_HOME to a writable folder with enough space"
        )
    reason = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"cannot download {model} from {constants.ENDPOINT} ({reason}); "
        "check the network and try again, or give a folder"
    )
