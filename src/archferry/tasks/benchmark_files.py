"""The records in NATS-Bench's and NAS-Bench-201's own files. Their pickles never run code."""

import bz2
import io
import pickle
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from archferry.core.errors import InputError
from archferry.core.pickles import read_plain_pickle

Record = dict[str, Any]
"""One architecture's results, under the number of epochs of each schedule."""

_RECORD_NAME = re.compile(r"\d{6}\.pickle\.pbz2")
_MAX_RECORD_BYTES = 64 * 2**20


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
    return read_plain_pickle(io.BytesIO(content), name)


def _nb201_records(path: Path) -> Iterator[Record]:
    """The file is one pickle, so it is loaded whole."""
    import torch

    scalar = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [np.dtype, scalar, (scalar, "numpy.core.multiarray.scalar")]
    allowed += [type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")]
    try:
        with torch.serialization.safe_globals(allowed):
            benchmark = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # torch's own message advises loading the file unchecked.
        raise pickle.UnpicklingError("it is damaged or is not plain data") from None
    for schedules in benchmark["arch2infos"].values():
        yield {"12": schedules["less"], "200": schedules["full"]}
