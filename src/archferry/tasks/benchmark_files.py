"""The records in NATS-Bench's and NAS-Bench-201's own files. Their pickles never run code."""

import bz2
import codecs
import collections
import io
import pickle
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from archferry.core.errors import InputError

Record = dict[str, Any]
"""One architecture's results, under the number of epochs of each schedule."""

_RECORD_NAME = re.compile(r"\d{6}\.pickle\.pbz2")
_MAX_RECORD_BYTES = 64 * 2**20


def _number(dtype: np.dtype, content: bytes) -> float:
    """In place of numpy's scalar constructor, which would also build objects."""
    return np.frombuffer(content, dtype).item()


_ALLOWED = {
    "collections.OrderedDict": collections.OrderedDict,
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray.scalar": _number,
    "numpy._core.multiarray.scalar": _number,
    "_codecs.encode": codecs.encode,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not allowed")
        return _ALLOWED[f"{module}.{name}"]


def read_records(path: Path) -> Iterator[Record]:
    if path.is_dir():
        for file in sorted(path.rglob("*.pbz2")):
            if _RECORD_NAME.fullmatch(file.name):
                with file.open("rb") as compressed:
                    yield _record(compressed, file.name)
    elif path.suffix.lower() == ".pth":
        yield from _nb201_records(path)
    elif tarfile.is_tarfile(path):
        with tarfile.open(path, "r|*") as archive:
            for member in archive:
                name = Path(member.name).name
                if (
                    member.isfile()
                    and _RECORD_NAME.fullmatch(name)
                    and (data := archive.extractfile(member))
                ):
                    yield _record(data, name)
    else:
        raise InputError(
            f"{path} is not a NATS-Bench -simple archive or folder, nor NAS-Bench-201's .pth. "
            "Of NATS-Bench, take the -simple.tar; CSV and Parquet tables need no import."
        )


def _record(compressed: IO[bytes], name: str) -> Record:
    with bz2.open(compressed) as file:
        content = file.read(_MAX_RECORD_BYTES + 1)
    if len(content) > _MAX_RECORD_BYTES:
        raise ValueError(f"{name} unpacks to over {_MAX_RECORD_BYTES >> 20} MB")
    return _Unpickler(io.BytesIO(content)).load()


def _nb201_records(path: Path) -> Iterator[Record]:
    """The file is one pickle, so it is loaded whole."""
    import torch

    allowed: list[Any] = [(found, name) for name, found in _ALLOWED.items() if "numpy" in name]
    allowed += [type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")]
    try:
        with torch.serialization.safe_globals(allowed):
            benchmark = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # torch's own message advises loading the file unchecked.
        raise pickle.UnpicklingError(
            "it is damaged or holds objects that are not allowed"
        ) from None
    for schedules in benchmark["arch2infos"].values():
        yield {"12": schedules["less"], "200": schedules["full"]}
