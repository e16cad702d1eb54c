"""Reads pickles of plain data and numpy arrays, and refuses any that would run other code."""

import pickle
from pathlib import Path
from typing import IO, Any

from archferry.core.errors import InputError

_ALLOWED = {
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


def load_plain_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return read_plain_pickle(file, str(path))


def read_plain_pickle(file: IO[bytes], origin: str) -> Any:
    class PlainUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            module = module.replace("numpy.core", "numpy._core")  # Its name before numpy 2.
            if (module, name) not in _ALLOWED:
                raise InputError(
                    f"{origin} asks for {module}.{name}, which is not plain data, so it was not "
                    "loaded. Fetch the file again from its publisher."
                )
            return super().find_class(module, name)

    # Latin-1 keeps the bytes of arrays that Python 2 wrote.
    return PlainUnpickler(file, encoding="latin1").load()
