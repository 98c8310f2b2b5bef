"""Finds a model of the hub in the Hugging Face cache, or downloads it there."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants  # takes milliseconds, unlike the rest of that package

from paceline.errors import PacelineError
from paceline.models import files
from paceline.models.description import ModelDescription
from paceline.models.gguf import names as gguf_names
from paceline.models.sources.modules import module_files, read_description

_REQUIRED = (files.CONFIG, files.TOKENIZER, files.TOKENIZER_CONFIG)
_OPTIONAL = (
    files.GENERATION_CONFIG,
    files.SPECIAL_TOKENS,
    files.CHAT_TEMPLATE,
    files.TOOL_TEMPLATE,
    files.DECISION_CONFIG,
    files.DECISION_TEMPLATE,
    *files.POOLING_CONFIGS,
)
_LISTING_SECONDS = 30
_NAMES_BYTES = 1 << 16  # of a weights file or its index, which both begin with tensors' names
_MENDING_SECONDS = 3  # short, since the launch goes on without an answer

_log = logging.getLogger(__name__)

Check = Callable[[ModelDescription], None]
"""Raises for a model that is not worth its download."""


def find_folder(model: str, before_download: Check | None) -> Path:
    """Only a missing file leads to a network call."""
    if not (folder := _cached_folder(model)):
        with _downloading(model):
            return _download_folder(model, before_download)
    if lacking := _lacking(folder):
        try:
            with _downloading(model):
                _, names = _listing(model, folder.name, _MENDING_SECONDS)
                _download_optional(model, folder, names)
        except PacelineError as error:
            _log.warning("%s runs without any %s that it may have: %s", model, lacking, error)
    return folder


def find_gguf(repository: str, tag: str, before_download: Check | None) -> Path:
    """The first file of the model that `tag` chooses."""
    if cached := _cached_gguf(repository, tag):
        return cached
    with _downloading(repository):
        return _download_gguf(repository, tag, before_download)


def _in_cache(repository: str) -> Path:
    """Follow the cache's documented layout: importing the hub's client would slow every launch."""
    return Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))


def _cached_folder(model: str) -> Path | None:
    repository = _in_cache(model)
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        entry = folder / files.weights_entry(files.names_in(folder), model)
    except (OSError, PacelineError):
        return None
    needed = [*(folder / name for name in (*_REQUIRED, *module_files(folder))), entry]
    whole = all(map(Path.exists, needed)) and all(map(Path.exists, files.weight_files(entry)))
    return folder if whole else None


def _lacking(folder: Path) -> str:
    """Another tool may have left out the files that hold the template and the end tokens, or
    those that say how to pool."""
    wanted = [files.GENERATION_CONFIG]
    with files.opened(folder / files.weights_entry(files.names_in(folder), folder.name)) as file:
        generates = b"model." in file.read(_NAMES_BYTES)
    if not generates:
        wanted = [*files.POOLING_CONFIGS]
    elif b'"chat_template"' not in files.read_bytes(folder / files.TOKENIZER_CONFIG):
        wanted.append(files.CHAT_TEMPLATE)
    return " or ".join(
        name for name in wanted if not ((folder / name).exists() or _absence(folder, name).exists())
    )


def _absence(folder: Path, name: str) -> Path:
    """The cache's note that a version of a model has no such file."""
    return folder.parents[1] / ".no_exist" / folder.name / name


def _cached_gguf(repository: str, tag: str) -> Path | None:
    """In any version: fetching another quantization moves `main` on, and leaves this one behind."""
    with suppress(OSError):
        snapshots = _in_cache(repository).glob("snapshots/*")
        for folder in sorted(snapshots, key=lambda path: -path.stat().st_mtime):
            names = [str(path.relative_to(folder)) for path in folder.rglob("*")]
            if len(found := gguf_names.matching(tag, names)) == 1:
                paths = [folder / name for name in gguf_names.parts_of(found[0])]
                if all(map(Path.exists, paths)):
                    return paths[0]
    return None


@contextmanager
def _downloading(model: str) -> Iterator[None]:
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    except PacelineError:
        raise
    except Exception as error:  # the hub's HTTP library, and so its errors, differ by version
        raise PacelineError(_explain(error, model)) from error


def _listing(
    repository: str, commit: str | None = None, seconds: float = _LISTING_SECONDS
) -> tuple[str, set[str]]:
    """A version's commit, by default the newest, and the names of its files."""
    from huggingface_hub import HfApi

    info = HfApi().model_info(repository, revision=commit, timeout=seconds)
    return info.sha or "main", {file.rfilename for file in info.siblings or []}


def _download(repository: str, name: str, commit: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name, revision=commit))


def _download_folder(model: str, check: Check | None) -> Path:
    _, names = _listing(model)
    has_weights = names & {files.WEIGHTS, files.WEIGHTS_INDEX}
    if not has_weights and (ggufs := gguf_names.models_among(names)):
        raise PacelineError(f"{model} holds GGUF files; {_choices(model, ggufs)}")
    files.require(files.CONFIG, names, model)
    # Whatever can be refused is refused before gigabytes are downloaded.
    config = _download(model, files.CONFIG)
    if files.MODULES in names:
        _download_optional(model, config.parent, names)
    description = read_description(config.parent, model)
    if check:
        check(description)
    entry = files.weights_entry(names, model)
    for name in _REQUIRED:
        files.require(name, names, model)
    # A file gets its name only once it is whole, and the optional ones come first. So when
    # `_cached_folder` finds what it needs, nothing else is missing, even after an interruption.
    _download_optional(model, config.parent, names)
    commit = config.parent.name  # which keeps all files of one version
    for name in _REQUIRED:
        _download(model, name, commit)
    for shard in files.weight_files(_download(model, entry, commit)):
        _download(model, shard.name, commit)
    return config.parent


def _download_optional(model: str, folder: Path, names: Collection[str]) -> None:
    for name in _OPTIONAL:
        if name in names:
            _download(model, name, folder.name)
        else:
            _absence(folder, name).parent.mkdir(parents=True, exist_ok=True)
            _absence(folder, name).touch()
    for name in module_files(folder):
        files.require(name, names, model)
        _download(model, name, folder.name)


def _download_gguf(repository: str, tag: str, check: Check | None) -> Path:
    from paceline.models.gguf.remote import describe_remote

    commit, names = _listing(repository)
    if not (models := gguf_names.models_among(names)):
        raise PacelineError(f"{repository} has no GGUF file; leave out :{tag}")
    if len(found := gguf_names.matching(tag, names)) != 1:
        problem = f"has several files in {tag}" if found else f"has no file in {tag}"
        raise PacelineError(f"{repository} {problem}; {_choices(repository, found or models)}")
    parts = gguf_names.parts_of(found[0])
    for name in parts:
        if name not in names:
            raise PacelineError(f"{repository} lacks {name}; use another quantization")
    description = describe_remote(f"{repository}:{tag}", repository, commit, parts)
    if check:
        check(description)
    first, *_ = (_download(repository, name, commit) for name in parts)
    return first


def _choices(repository: str, models: list[str]) -> str:
    tags = gguf_names.tags(models)
    usual = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
    return f"choose one of {', '.join(tags)}, as in {repository}:{usual}"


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
