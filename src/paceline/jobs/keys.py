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
from functools import lru_cache
from pathlib import Path

from paceline import machine
from paceline.disk import open_locked, sync_folder, writing
from paceline.errors import DiskTrouble, InUse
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


def server_store(data_dir: str | None, api_key: str | None) -> Store:
    """A server's store, with the unowned one moved in if that is known to be meant for it.

    Servers shared the default directory without anyone choosing so, and its files may be any key's.
    A directory that was named is taken to be this server's, but only until it has other stores.
    """
    store, unowned = KeyStore(data_dir, api_key), unowned_store(data_dir)
    try:
        if unowned.is_empty():
            return store
        if data_dir and not (_root(data_dir) / "stores").exists():
            store.take_from(unowned)
        else:
            _log.warning(
                "%s does not record whose files it holds, so they are not served. "
                "`paceline rekey --unowned` gives them to a key.",
                unowned.folder,
            )
    except (DiskTrouble, InUse) as error:
        _log.warning("The files in %s are not served: %s.", unowned.folder, error)
    return store


def _root(data_dir: str | None) -> Path:
    return Path(os.path.expanduser(data_dir or machine.data_dir())).absolute()


@lru_cache
def _hash(api_key: str, salt: bytes) -> str:
    """Slow, so that guessing a key from a folder's name is too. Stored folders fix these costs."""
    key = api_key.encode(errors="surrogateescape")
    return hashlib.scrypt(key, salt=salt, n=2**14, r=8, p=5, dklen=16).hex()
