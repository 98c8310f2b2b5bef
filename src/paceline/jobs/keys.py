"""Gives each API key a store of its own in the data directory.

stores/salt     random bytes, so that no table of hashes made elsewhere reveals a key
stores/HASH/    the store of the key with that hash
stores/no-key/  the store of servers with no key
jobs/           the one store of version 1, which does not record whose it is
"""

import hashlib
import logging
import os
import secrets
import shlex
from functools import lru_cache
from pathlib import Path

from paceline import machine
from paceline.disk import open_locked, sync_folder, writing
from paceline.errors import DiskTrouble
from paceline.jobs.store import Store

_log = logging.getLogger(__name__)


class KeyStore(Store):
    """The store that servers with `api_key` share. None stands for no key."""

    def __init__(self, data_dir: str | None, api_key: str | None) -> None:
        super().__init__(_root(data_dir) / "stores")
        self._api_key = api_key

    @property
    def folder(self) -> Path:
        """Found anew each time, since another server may be the one to make the salt."""
        if self._api_key is None:
            return self._path / "no-key"
        try:
            salt = (self._path / "salt").read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            salt = b""
        except OSError as error:
            raise DiskTrouble(f"cannot read {error.filename}: {error.strerror}") from None
        return self._path / (_hash(self._api_key, salt) if salt else "not-made")

    def _make_folder(self) -> None:
        with writing(self._path):
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            with open_locked(self._path / "salt", wait=True) as salt:
                if not salt.seek(0, os.SEEK_END):
                    salt.write(secrets.token_bytes(16))
                    os.fsync(salt.fileno())
                    sync_folder(self._path)
        super()._make_folder()


def unowned_store(data_dir: str | None) -> Store:
    return Store(_root(data_dir) / "jobs")


def warn_of_unowned(data_dir: str | None, api_key: str | None) -> None:
    """No server takes such files by itself, since they may have been stored behind any key."""
    unowned = unowned_store(data_dir)
    command = ["paceline", "rekey", "--unowned"]
    command += ["--api-key", "KEY"] if api_key else ["--no-key"]  # a log must not hold the key
    try:
        if not unowned.is_empty():
            _log.warning(
                "%s does not record whose files it holds, so they are not served. "
                "If they are this server's, run: %s",
                unowned.folder,
                shlex.join([*command, "--data-dir", str(_root(data_dir))]),
            )
    except DiskTrouble as error:
        _log.warning("The files in %s are not served: %s.", unowned.folder, error)


def _root(data_dir: str | None) -> Path:
    return Path(os.path.expanduser(data_dir or machine.data_dir())).absolute()


@lru_cache
def _hash(api_key: str, salt: bytes) -> str:
    """Slow, so that guessing a key from a folder's name is too. Stored folders fix these costs."""
    key = api_key.encode(errors="surrogateescape")
    return hashlib.scrypt(key, salt=salt, n=2**14, r=8, p=5, dklen=16).hex()
