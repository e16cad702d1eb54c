"""Writes that a kill cannot leave half done."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from archferry.core.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

FORMAT_VERSION = 1
"""Of run folders, agents, checkpoints and Parquet files."""
PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` in one step when the block succeeds."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None


def write_parquet(path: Path, table: "pa.Table") -> None:
    import pyarrow.parquet as pq

    metadata = {**(table.schema.metadata or {}), b"archferry.format": str(FORMAT_VERSION)}
    with replacing(path) as scratch:
        pq.write_table(table.replace_schema_metadata(metadata), scratch)


def check_format(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this archferry reads up to {FORMAT_VERSION}. "
            "Upgrade archferry."
        )


def cache_folder() -> Path:
    """Where files that can be rebuilt are kept: `ARCHFERRY_CACHE`, or the user's cache."""
    folder = Path(os.environ.get("ARCHFERRY_CACHE") or platformdirs.user_cache_dir("archferry"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
