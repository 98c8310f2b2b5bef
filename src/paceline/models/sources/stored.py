"""The models on this disk: their downloads, and the weights that have been packed from them.

Other programs keep their downloads in the Hugging Face cache too, and a model that was given as a
folder or a file is the user's own. Of that, only the packed weights are ever removed.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo, constants, scan_cache_dir

from paceline.disk import writing
from paceline.errors import PacelineError
from paceline.models.gguf import names as gguf_names
from paceline.models.sources import cache
from paceline.models.sources.location import locate
from paceline.models.sources.modules import read_description


@dataclass(slots=True)
class StoredModel:
    name: str  # as `paceline serve` takes it
    repository: CachedRepoInfo | None = None  # None for the user's own folder or file
    downloads: list[CachedFileInfo] = field(default_factory=list)  # in every version
    gguf: str | None = None  # the name of its first file in the repository
    packed: list[cache.Entry] = field(default_factory=list)

    @property
    def download_bytes(self) -> int:
        return sum({file.blob_path: file.size_on_disk for file in self.downloads}.values())

    @property
    def packed_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self.packed)

    def is_for_paceline(self) -> bool:
        """Whether it has been launched, or looks as if it could be."""
        folders = (it.snapshot_path for it in self.repository.revisions) if self.repository else ()
        return bool(self.packed or self.gguf) or any(map(_is_supported, folders))


class Store:
    """What is on the disk at this moment."""

    def __init__(self) -> None:
        folder = constants.HF_HUB_CACHE
        self._hub = scan_cache_dir(folder) if os.path.isdir(folder) else None
        repositories = self._hub.repos if self._hub else ()
        self.models = [
            model for each in repositories if each.repo_type == "model" for model in _models(each)
        ]
        owners = {file.file_path: model for model in self.models for file in model.downloads}
        for entry in cache.entries():
            origin = _origin(entry)
            owner = owners.get(_in_real_folder(entry.weight_files[0])) or owners.get(origin)
            if owner is None:
                owner = owners[origin] = StoredModel(str(origin))
                self.models.append(owner)
            owner.packed.append(entry)
        self.models.sort(key=lambda model: (model.repository is None, model.name.lower()))

    def find(self, name: str) -> StoredModel:
        """As at a launch, a name that is a path on the disk means that path."""
        path = Path(os.path.expanduser(name))
        if name and path.exists():
            return self._own(name, path)
        repository, _, tag = name.partition(":")
        held = [it for it in self.models if it.repository and it.repository.repo_id == repository]
        chosen = gguf_names.matching(tag, (it.gguf for it in held if it.gguf)) if tag else [None]
        found = [it for it in held if it.gguf in chosen]
        found = found or [it for it in self.models if it.name == str(_in_real_folder(path))]
        if len(found) == 1:
            return found[0]
        if held:
            names = ", ".join(model.name for model in held)
            raise PacelineError(f"{name} is not one model on this disk; there is {names}")
        raise PacelineError(f"{name} is not on this disk; `paceline models list` shows what is")

    def remove(self, model: StoredModel, only_packed: bool) -> None:
        for entry in model.packed:
            cache.remove_entry(entry)
        if self._hub and model.repository and not only_packed:
            with writing(model.repository.repo_path):
                _remove_downloads(self._hub, model.repository.repo_path, model.downloads)

    def _own(self, name: str, path: Path) -> StoredModel:
        located = locate(name)
        origin = located.resolve() if located.is_dir() else _in_real_folder(located)
        first = origin.with_name(gguf_names.parts_of(origin.name)[0])
        packed = [it for model in self.models for it in model.packed if _origin(it) == first]
        if not packed:
            raise PacelineError(f"{path} has no packed weights, and your files are never removed")
        return StoredModel(name, packed=packed)


def _models(repository: CachedRepoInfo) -> Iterator[StoredModel]:
    """One for each GGUF model, and one for all the other files."""
    by_name: dict[str, list[CachedFileInfo]] = {}
    for version in repository.revisions:
        for file in version.files:
            name = str(file.file_path.relative_to(version.snapshot_path))
            by_name.setdefault(name, []).append(file)
    ggufs = gguf_names.models_among(by_name)
    for first, tag in zip(ggufs, gguf_names.tags(ggufs), strict=True):
        parts = [file for name in gguf_names.parts_of(first) for file in by_name.pop(name, ())]
        yield StoredModel(f"{repository.repo_id}:{tag}", repository, parts, first)
    if by_name or not ggufs:
        others = [file for versions in by_name.values() for file in versions]
        yield StoredModel(repository.repo_id, repository, others)


def _remove_downloads(hub: HFCacheInfo, repository: Path, doomed: list[CachedFileInfo]) -> None:
    # The library keeps a blob that another file needs. But it would follow a link that the user
    # has put there, and delete their own file.
    links = [file for file in doomed if repository not in file.blob_path.parents]
    for link in links:
        link.file_path.unlink()
    hub.delete_files(*(file for file in doomed if file not in links)).execute()
    is_empty = all(path.is_dir() for path in (repository / "snapshots").rglob("*"))
    if is_empty and not repository.is_symlink():
        shutil.rmtree(repository)  # its refs, and any download that was interrupted


def _is_supported(folder: Path) -> bool:
    try:
        read_description(folder, folder.name)
    except PacelineError:
        return False
    return True


def _origin(entry: cache.Entry) -> Path:
    """The folder, or the first GGUF file, that was packed."""
    first = _in_real_folder(entry.weight_files[0])
    return first.parent if first.suffix == ".safetensors" else first


def _in_real_folder(path: Path) -> Path:
    """The file itself is not resolved, since in the Hugging Face cache it is a link to a blob."""
    return path.absolute().parent.resolve() / path.name
