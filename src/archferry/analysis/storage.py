"""Runs that are kept in a folder, or at any URI that pyarrow reaches."""

import itertools
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from archferry.core.errors import InputError, RunError
from archferry.core.files import PARTIAL_SUFFIX

_RENEW_EVERY_S = 2.0
_RENEWALS_MISSED = 8
"""A lease that has not changed for this many renewals belongs to a process that is gone."""


def is_uri(location: str | Path) -> bool:
    return "://" in str(location)


def holds_run(location: str) -> bool:
    filesystem, root = _open(location)
    return filesystem.get_file_info(f"{root}/run.json").is_file


class Folder:
    """A folder that is worked on in place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lease: _Lease | None = None

    def push(self) -> None:
        """Make what was written under `path` durable."""


class _Copy(Folder):
    """A local copy of remote files."""

    def __init__(self, path: Path, filesystem: fs.FileSystem, root: str, recursive: bool) -> None:
        super().__init__(path)
        self._filesystem, self._root = filesystem, root
        selector = fs.FileSelector(root, allow_not_found=True, recursive=recursive)
        for info in filesystem.get_file_info(selector):
            if info.is_file and not info.base_name.startswith("."):
                local = path / info.path.removeprefix(root).lstrip("/")
                local.parent.mkdir(parents=True, exist_ok=True)
                _copy(filesystem, info.path, fs.LocalFileSystem(), str(local))
        self._pushed = self._stamps()

    def push(self) -> None:
        if self.lease and self.lease.is_lost:
            raise RunError("Another process has taken this --out over. Let that one finish.")
        stamps = self._stamps()
        changed = [name for name in stamps if stamps[name] != self._pushed.get(name)]
        # In the order of writing and with run.json first, so that a kill leaves a run that resumes.
        for name in sorted(changed, key=lambda name: (name.name != "run.json", stamps[name])):
            folder = "/".join((self._root, *name.parent.parts))
            scratch = f"{folder}/.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
            self._filesystem.create_dir(folder)
            _copy(fs.LocalFileSystem(), str(self.path / name), self._filesystem, scratch)
            self._filesystem.move(scratch, f"{folder}/{name.name}")
        for name in self._pushed.keys() - stamps.keys():
            self._filesystem.delete_file(f"{self._root}/{name.as_posix()}")
        self._pushed = stamps

    def _stamps(self) -> dict[Path, tuple[int, int, int]]:
        stats = {file: file.stat() for file in self.path.rglob("[!.]*") if file.is_file()}
        return {
            file.relative_to(self.path): (stat.st_mtime_ns, stat.st_ino, stat.st_size)
            for file, stat in stats.items()
        }


class _Lease:
    """A file that its holder keeps rewriting, since object stores have no locks.

    Others watch it for changes, so the machines' clocks need not agree.
    """

    def __init__(self, filesystem: fs.FileSystem, root: str) -> None:
        self._filesystem, self._root, self._path = filesystem, root, f"{root}/.lease"
        self._holder, self._renewals = uuid.uuid4().hex.encode(), itertools.count()
        self._released = threading.Event()
        self.is_lost = False

    @contextmanager
    def held(self) -> Iterator[None]:
        self._wait_until_free()
        self._filesystem.create_dir(self._root)
        self._write()
        renewing = threading.Thread(target=self._renew, daemon=True)
        renewing.start()
        try:
            yield
        finally:
            self._released.set()
            renewing.join()
            if self._read().startswith(self._holder):
                self._filesystem.delete_file(self._path)

    def _wait_until_free(self) -> None:
        seen = self._read()
        for _ in range(_RENEWALS_MISSED if seen else 0):
            time.sleep(_RENEW_EVERY_S)
            if self._read() != seen:
                raise InputError(
                    "Another process is writing to this --out. Wait for it, or use another."
                )

    def _renew(self) -> None:
        while not (self._released.wait(_RENEW_EVERY_S) or self.is_lost):
            with suppress(OSError):  # The storage may answer again in time.
                # Of two that start in the same moment, the one that wrote first gives way.
                self.is_lost = not self._read().startswith(self._holder)
                if not self.is_lost:
                    self._write()

    def _read(self) -> bytes:
        with suppress(FileNotFoundError), self._filesystem.open_input_stream(self._path) as file:
            return file.read()
        return b""

    def _write(self) -> None:
        with self._filesystem.open_output_stream(self._path) as file:
            file.write(b"%b %d" % (self._holder, next(self._renewals)))


@contextmanager
def sole_writer(location: str | Path) -> Iterator[Folder]:
    """The top files of `location`. A URI is leased meanwhile; a folder has the run's own lock."""
    if not is_uri(location):
        yield Folder(Path(location))
        return
    lease = _Lease(*_open(str(location)))
    with lease.held(), local_folder(location, recursive=False) as copy:
        copy.lease = lease
        yield copy


@contextmanager
def local_folder(
    location: str | Path, inside: str = "", recursive: bool = True
) -> Iterator[Folder]:
    """The folder `inside` of `location`, or a copy of it that lasts as long as the block."""
    if not is_uri(location):
        yield Folder(Path(location, inside))
        return
    filesystem, root = _open(str(location))
    with tempfile.TemporaryDirectory(prefix="archferry-") as scratch:
        yield _Copy(Path(scratch), filesystem, f"{root}/{inside}".rstrip("/"), recursive)


def _open(location: str) -> tuple[fs.FileSystem, str]:
    if not is_uri(location):
        return fs.LocalFileSystem(), location
    try:
        filesystem, root = fs.FileSystem.from_uri(location)
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"Cannot open the storage ({error}). Give a folder, or a URI such as s3://bucket/runs."
        ) from None
    return filesystem, root.rstrip("/")


def _copy(origin: fs.FileSystem, source: str, destination: fs.FileSystem, target: str) -> None:
    fs.copy_files(source, target, source_filesystem=origin, destination_filesystem=destination)
