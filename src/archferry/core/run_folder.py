"""The run folder: who may write to it, and when a command resumes the run inside it."""

import importlib.metadata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from archferry.core import files
from archferry.core.errors import InputError
from archferry.core.settings import Settings, dump_yaml, flatten, read_yaml
from archferry.core.state import load_state, save_state

ARCHITECTURE_FILE = "architecture.json"
_CHECKPOINT_FILE = "checkpoint.safetensors"
_LIBRARIES = ("archferry", "numpy", "torch", "torchvision", "ray", "pyarrow")
_PLAIN = (str, int, float, type(None))


class RunFolder:
    """A run on disk. It names no path of its own, so it can be moved. Write through `open`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if not self.holds_run(self.path):
            raise InputError(f"{path} is not a run folder: it has no run.json. Check the path.")
        self.info: dict[str, Any] = files.read_json(self.path / "run.json")
        files.check_format(self.info["format_version"], self.path)

    @staticmethod
    def holds_run(path: str | Path) -> bool:
        return (Path(path) / "run.json").is_file()

    @classmethod
    @contextmanager
    def open(
        cls, path: str | Path, job: str, settings: Settings, fingerprint: str, device: str = "cpu"
    ) -> Iterator["RunFolder"]:
        """Start or resume the run at `path`, and keep other writers out meanwhile.

        `fingerprint` identifies the data. Resuming needs the same job, data and settings, apart
        from those in `settings.may_grow` and `settings.may_change`.
        """
        path = Path(path)
        if not cls.holds_run(path):
            _require_vacant(path)
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / ".lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            message = f"Another process is writing to {path}. Wait for it, or use another --out."
            raise InputError(message) from None
        try:
            values = settings.model_dump(mode="json")
            if cls.holds_run(path):
                cls(path)._require_same_run(job, settings, fingerprint, device)
            else:
                info = {"format_version": files.FORMAT_VERSION, "job": job, "device": device}
                info |= {"data_fingerprint": fingerprint, "libraries": _library_versions()}
                files.write_json(path / "run.json", info)
            for leftover in path.glob(f".*{files.PARTIAL_SUFFIX}"):
                leftover.unlink()
            files.write_text(path / "config.yaml", dump_yaml(values))
            yield cls(path)
        finally:
            lock.release()

    @property
    def job(self) -> str:
        return self.info["job"]

    @property
    def config(self) -> dict[str, Any]:
        """The resolved settings; empty if the run was killed before it wrote them."""
        path = self.path / "config.yaml"
        return read_yaml(path) if path.exists() else {}

    def record(self, **entries: Any) -> None:
        """Add entries to run.json."""
        self.info |= entries
        files.write_json(self.path / "run.json", self.info)

    def save_checkpoint(self, state: Mapping[str, Any]) -> None:
        save_state(self.path / _CHECKPOINT_FILE, state)

    def load_checkpoint(self) -> dict[str, Any] | None:
        path = self.path / _CHECKPOINT_FILE
        return load_state(path) if path.exists() else None

    def drop_checkpoint(self) -> None:
        (self.path / _CHECKPOINT_FILE).unlink(missing_ok=True)

    def _require_same_run(
        self, job: str, settings: Settings, fingerprint: str, device: str
    ) -> None:
        if self.job != job:
            raise InputError(f"{self.path} holds a run of `{self.job}`. Use another --out.")
        before, now = flatten(self.config), flatten(settings.model_dump(mode="json"))
        if before:  # A setting that a folder does not list had the value that is its default.
            fields = type(settings).model_fields.items()
            before = {n: f.default for n, f in fields if isinstance(f.default, _PLAIN)} | before
        changed = [name for name in before if name in now and before[name] != now[name]]
        refused = [n for n in changed if not _may_resume(settings, n, before[n], now[n])]
        other_data = not refused and self.info["data_fingerprint"] != fingerprint
        if refused or other_data:
            differences = [f"{n} was {before[n]!r}, now {now[n]!r}" for n in refused or changed]
            differences += ["its inputs had other contents"] * other_data
            if self.info["device"] != device:  # Some defaults depend on it.
                differences.append(f"it began on {self.info['device']}, and this is {device}")
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(differences)}.\n"
                "Repeat the original command to resume it, or use another --out."
            )


def write_design(folder: Path, space: str, arch: str, details: Mapping[str, Any]) -> None:
    entries = {"format_version": files.FORMAT_VERSION, "space": space, "arch": arch}
    files.write_json(folder / ARCHITECTURE_FILE, entries | dict(details))


def _may_resume(settings: Settings, name: str, before: Any, now: Any) -> bool:
    if name not in settings.may_grow or None in (before, now):
        return name in settings.may_change
    return set(now) >= set(before) if isinstance(now, list) else now > before


def _require_vacant(path: Path) -> None:
    if path.is_file():
        raise InputError(f"{path} is a file. Give --out a new or empty folder.")
    if path.is_dir() and any(not entry.name.startswith(".") for entry in path.iterdir()):
        raise InputError(
            f"{path} holds files that are not a run. Give --out a new or empty folder."
        )


def _library_versions() -> dict[str, str]:
    return {
        name: found.version
        for name in _LIBRARIES
        for found in importlib.metadata.distributions(name=name)
    }
