"""Runs that are kept in a folder, or at any URI that pyarrow reaches."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from archferry.core.errors import InputError
from archferry.core.files import PARTIAL_SUFFIX


def is_uri(location: str | Path) -> bool:
    return "://" in str(location)


def holds_run(location: str) -> bool:
    filesystem, root = _open(location)
    return filesystem.get_file_info(f"{root}/run.json").is_file


class Folder:
    """A folder that is worked on in place."""

    def __init__(self, path: Path) -> None:
        self.path = path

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
