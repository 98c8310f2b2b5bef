"""The server's files and batches, on disk. Any threads and processes may share one store.

store.sqlite3   each file's and each batch's object
files/ID        a file's contents, which never change
work/ID.*       an unfinished batch's lock and results
"""

import json
import os
import re
import reprlib
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, cast

from paceline.disk import open_locked, replacing, sync_folder, writing
from paceline.errors import DiskTrouble, InUse, InvalidRequest
from paceline.protocols.openai.batches import Batch, FileDeleted, FileObject
from paceline.protocols.openai.errors import NotFound
from paceline.protocols.wire import to_json

VERSION = 2  # the tables are those of version 1, which had one store for all keys

MAX_STORE_BYTES = 10 * 2**30
MAX_FILES = 10_000
MAX_UNFINISHED_BATCHES = 1000

UNFINISHED = ("validating", "in_progress", "cancelling")

Table = Literal["files", "batches"]
OutputKey = Literal["output_file_id", "error_file_id"]

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files (
    id TEXT PRIMARY KEY, purpose TEXT NOT NULL, bytes INTEGER NOT NULL, object TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS batches (
    id TEXT PRIMARY KEY, status TEXT NOT NULL, input_file_id TEXT NOT NULL,
    model_digest TEXT NOT NULL, object TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS batches_by_status ON batches (status);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_DATABASE = "store.sqlite3"
_IS_UNFINISHED = f"status IN {UNFINISHED}"
_ID = re.compile(r"(file-|batch_)[0-9a-f]{24}")
_BUSY_SECONDS = 60


def new_id(prefix: Literal["file-", "batch_"]) -> str:
    """Ids sort by age, so a list can go on after one that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(4)}"


class Store:
    """Makes nothing on disk until the first file is added."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def folder(self) -> Path:
        return self._path

    def exists(self) -> bool:
        return os.path.exists(self.folder / _DATABASE)

    def is_empty(self) -> bool:
        with self._connection() as db:
            return not db.execute("SELECT id FROM files UNION SELECT id FROM batches").fetchone()

    def add_file(self, contents: BinaryIO, size_bytes: int, name: str) -> FileObject:
        with self._transaction(make=True) as db:
            self._check_disk_use(db, size_bytes)
            if db.execute("SELECT count(*) FROM files").fetchone()[0] >= MAX_FILES:
                raise DiskTrouble(f"the server keeps at most {MAX_FILES:,} files; delete some")
            file = _insert_file(db, size_bytes, name, "batch")
            with replacing(self.file_path(file["id"])) as copy:
                shutil.copyfileobj(contents, copy)
        return file

    def file(self, file_id: str) -> FileObject:
        with self._connection() as db:
            return cast(FileObject, _get(db, "files", file_id))

    def file_path(self, file_id: str) -> Path:
        return self.folder / "files" / _checked(file_id)

    def delete_file(self, file_id: str) -> FileDeleted:
        with self._transaction() as db:
            _get(db, "files", file_id)
            query = f"SELECT id FROM batches WHERE input_file_id = ? AND {_IS_UNFINISHED}"
            for (batch_id,) in db.execute(query, [file_id]):
                raise InvalidRequest(f"{batch_id} still needs this file; cancel it, or wait")
            db.execute("DELETE FROM files WHERE id = ?", [file_id])
        with writing(self.folder):
            self.file_path(file_id).unlink(missing_ok=True)
        return FileDeleted(id=file_id, object="file", deleted=True)

    def add_batch(self, batch: Batch, model_digest: str) -> None:
        with self._transaction() as db:
            if _get(db, "files", batch["input_file_id"])["purpose"] != "batch":
                raise InvalidRequest("input_file_id names a batch's output", "input_file_id")
            self._check_disk_use(db, 0)
            query = f"SELECT count(*) FROM batches WHERE {_IS_UNFINISHED}"
            if db.execute(query).fetchone()[0] >= MAX_UNFINISHED_BATCHES:
                raise DiskTrouble(
                    f"{MAX_UNFINISHED_BATCHES:,} batches are unfinished; cancel, or wait"
                )
            row = batch["id"], batch["status"], batch["input_file_id"], model_digest, to_json(batch)
            db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?)", row)

    def batch(self, batch_id: str) -> Batch:
        with self._connection() as db:
            return cast(Batch, _get(db, "batches", batch_id))

    def unfinished(self) -> list[tuple[str, str, str]]:
        """Each such batch's id, status and model digest, oldest first."""
        query = f"SELECT id, status, model_digest FROM batches WHERE {_IS_UNFINISHED} ORDER BY id"
        with self._connection() as db:
            return db.execute(query).fetchall()

    def page(
        self, table: Table, after: str, limit: int, newest_first: bool = True, purpose: str = ""
    ) -> dict[str, Any]:
        conditions = {"id < ?" if newest_first else "id > ?": after, "purpose = ?": purpose}
        given = {condition: value for condition, value in conditions.items() if value}
        query = (
            f"SELECT object FROM {table} WHERE {' AND '.join(given) or 'true'} "
            f"ORDER BY id {'DESC' if newest_first else 'ASC'} LIMIT {limit + 1}"
        )
        with self._connection() as db:
            found = [json.loads(text) for (text,) in db.execute(query, [*given.values()])]
        data = found[:limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return {
            "object": "list",
            "data": data,
            "first_id": first,
            "last_id": last,
            "has_more": len(found) > limit,
        }

    @contextmanager
    def editing(
        self, batch_id: str, outputs: Mapping[OutputKey, Iterable[bytes]] | None = None
    ) -> Iterator[Batch]:
        """Change a batch, and give it those files. A crash leaves either all of that or none."""
        drafts = {key: self._work_path(batch_id, key) for key in outputs or {}}
        for key, lines in (outputs or {}).items():
            with replacing(drafts[key]) as draft:  # this can be slow, so nobody is locked out yet
                draft.writelines(lines)
        with self._transaction() as db, writing(self.folder):
            batch: Batch = _get(db, "batches", batch_id)
            for key, path in drafts.items():
                name = f"{batch_id}_{key.removesuffix('_file_id')}.jsonl"
                file_id = _insert_file(db, path.stat().st_size, name, "batch_output")["id"]
                path.replace(self.file_path(file_id))
                sync_folder(self.folder / "files")
                batch[key] = file_id
            yield batch
            update = "UPDATE batches SET status = ?, object = ? WHERE id = ?"
            db.execute(update, (batch["status"], to_json(batch), batch_id))

    @contextmanager
    def claim(self, batch_id: str) -> Iterator[Path]:
        """Be the one who works on a batch, or raise `InUse`. Gives the path of its results."""
        with writing(self.folder):
            lock = open_locked(self._work_path(batch_id, "lock"))
        with lock:
            yield self._work_path(batch_id, "jsonl")

    def check_disk_use(self) -> None:
        with self._connection() as db:
            self._check_disk_use(db, 0)

    def sweep(self) -> None:
        """Remove the work of batches that have ended, and whatever a crash left half made."""
        with self._transaction() as db, writing(self.folder):
            query = f"SELECT id FROM files UNION SELECT id FROM batches WHERE {_IS_UNFINISHED}"
            needed = {name for (name,) in db.execute(query)}
            for path in [*self.folder.glob("files/*"), *self.folder.glob("work/*")]:
                if (owner := _ID.search(path.name)) and owner[0] not in needed:
                    path.unlink(missing_ok=True)

    def take_from(self, old: "Store") -> tuple[int, int]:
        """Move in all of another store's files and batches, and count each.

        They are here before they are gone from there, so after a crash it can be done again.
        """
        with old._transaction() as old_db:
            for batch_id, _, _ in old.unfinished():
                try:
                    with old.claim(batch_id):
                        pass
                except InUse:
                    raise InUse(f"a server is running {batch_id}; stop it first") from None
            with self._transaction(make=True) as db, writing(self.folder):
                new_ids = _copy_rows(old_db, db, "files") | _copy_rows(old_db, db, "batches")
                for name in ("files", "work"):
                    (self.folder / name).mkdir(exist_ok=True)
                    for path in old.folder.glob(f"{name}/*"):
                        if path.name.removesuffix(".jsonl") in new_ids:
                            (self.folder / name / path.name).unlink(missing_ok=True)
                            (self.folder / name / path.name).hardlink_to(path)
                    sync_folder(self.folder / name)
            files = old_db.execute("DELETE FROM files").rowcount
            batches = old_db.execute("DELETE FROM batches").rowcount
        old.sweep()
        return files, batches

    def _make_folder(self) -> None:
        with writing(self.folder):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # prompts are private
            sync_folder(self.folder.parent)

    def _work_path(self, batch_id: str, suffix: str) -> Path:
        return self.folder / "work" / f"{_checked(batch_id)}.{suffix}"

    def _check_disk_use(self, db: sqlite3.Connection, more_bytes: int) -> None:
        used_bytes = db.execute("SELECT total(bytes) FROM files").fetchone()[0]
        for path in [self.folder / _DATABASE, *self.folder.glob("work/*")]:
            with suppress(FileNotFoundError):
                used_bytes += path.stat().st_size
        if used_bytes + more_bytes > MAX_STORE_BYTES:
            limit = f"{MAX_STORE_BYTES / 2**30:g} GiB"
            raise DiskTrouble(f"the server's files would pass their limit of {limit}; delete some")

    @contextmanager
    def _transaction(self, make: bool = False) -> Iterator[sqlite3.Connection]:
        """Excludes every other writer. Only under it may a name appear in `files/`."""
        with self._connection(make) as db:
            db.execute("BEGIN IMMEDIATE")
            yield db
            db.execute("COMMIT")

    @contextmanager
    def _connection(self, make: bool = False) -> Iterator[sqlite3.Connection]:
        """A store that has not been made reads as an empty one."""
        if make:
            self._make_folder()
        database = self.folder / _DATABASE
        where = database if make or self.exists() else ":memory:"
        try:
            with closing(sqlite3.connect(where, timeout=_BUSY_SECONDS, isolation_level=None)) as db:
                version = db.execute("PRAGMA user_version").fetchone()[0]
                if version > VERSION:
                    raise DiskTrouble(
                        f"{self.folder} was written by a later version of Paceline; "
                        "upgrade, or choose another --data-dir"
                    )
                if not version:
                    db.executescript(_SCHEMA)
                yield db
        except sqlite3.DatabaseError as error:
            raise DiskTrouble(f"cannot use {database}: {error}") from None


def _checked(given_id: str) -> str:
    """Only an id of our own making ever becomes part of a path."""
    if not _ID.fullmatch(given_id):
        raise NotFound(f"nothing has the id {reprlib.repr(given_id)}")
    return given_id


def _get(db: sqlite3.Connection, table: Table, given_id: str) -> Any:
    for (text,) in db.execute(f"SELECT object FROM {table} WHERE id = ?", [_checked(given_id)]):
        return json.loads(text)
    raise NotFound(f"none of this server's {table} has the id {given_id}")


def _copy_rows(source: sqlite3.Connection, target: sqlite3.Connection, table: Table) -> set[str]:
    """Gives the ids of the rows that `target` did not have."""
    rows = source.execute(f"SELECT * FROM {table}")
    insert = f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(rows.description))})"
    return {row[0] for row in rows if target.execute(insert, row).rowcount}


def _insert_file(
    db: sqlite3.Connection, size_bytes: int, name: str, purpose: Literal["batch", "batch_output"]
) -> FileObject:
    file = FileObject(
        id=new_id("file-"),
        object="file",
        bytes=size_bytes,
        created_at=int(time.time()),
        filename=name,
        purpose=purpose,
        status="processed",
    )
    row = file["id"], purpose, size_bytes, to_json(file)
    db.execute("INSERT INTO files VALUES (?, ?, ?, ?)", row)
    return file
