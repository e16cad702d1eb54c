"""Nested state (arrays, tensors, JSON values) as one safetensors file, with nothing pickled."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from archferry.core.errors import InputError
from archferry.core.files import FORMAT_VERSION, check_format, replacing


def save_state(path: Path, state: Mapping[str, Any]) -> None:
    arrays: dict[str, np.ndarray] = {}
    outline = json.dumps(_outline(state, arrays))
    metadata = {"archferry.format": str(FORMAT_VERSION), "state": outline}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, metadata))


def load_state(path: Path) -> dict[str, Any]:
    """What `save_state` was given, with torch tensors on the CPU."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            check_format(int(metadata["archferry.format"]), path)
            return _rebuild(json.loads(metadata["state"]), file)
    except (safetensors.SafetensorError, KeyError, OSError):
        raise InputError(f"{path} is damaged or is not archferry's. Check the path.") from None


def _outline(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for `value`. Every JSON object is a {kind: content} tag, so keys keep their types."""
    if isinstance(value, Mapping):
        pairs = [[_outline(key, arrays), _outline(item, arrays)] for key, item in value.items()]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [_outline(item, arrays) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    is_tensor = hasattr(value, "detach")
    if is_tensor or isinstance(value, np.ndarray):
        name = str(len(arrays))
        arrays[name] = np.array(value.detach().cpu().numpy() if is_tensor else value, order="C")
        return {"tensor" if is_tensor else "array": name}
    return value.item() if isinstance(value, np.generic) else value


def _rebuild(outline: Any, file: Any) -> Any:
    if isinstance(outline, list):
        return [_rebuild(item, file) for item in outline]
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "dict":
        return {_rebuild(key, file): _rebuild(item, file) for key, item in content}
    if kind == "tuple":
        return tuple(_rebuild(content, file))
    if kind == "array":
        return file.get_tensor(content)
    import torch

    return torch.from_numpy(file.get_tensor(content))
