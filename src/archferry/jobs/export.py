"""`archferry export`: a trained network as files that need no archferry, checked against it."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from archferry.core import files
from archferry.core.errors import InputError, RunError
from archferry.core.run_folder import RunFolder
from archferry.jobs.architecture_file import resolve_architecture
from archferry.jobs.train import load_classifier

_FILES = ("model.onnx", "model.pt2", "model.json")
_TOLERANCE = 1e-3
"""On a logit, as a share of the largest one."""


def export(run: str | Path, out: str | Path) -> dict[str, Any]:
    """Write model.onnx, model.pt2 and model.json into `out`, and return model.json's content."""
    folder, out = RunFolder(run), Path(out)
    if folder.job != "train":
        raise InputError(
            f"{run} holds no trained network. Run: archferry train {run} DATA --out RUN"
        )
    import torch

    from archferry.networks import deployment
    from archferry.networks.cost import count_macs, count_parameters

    network = load_classifier(run)
    epochs_done = len((folder.load_checkpoint() or {})["rows"])
    if epochs_done < folder.config["epochs"]:
        raise InputError(
            f"{run} stopped after epoch {epochs_done}. Repeat its `train` to finish it."
        )
    weights = files.digest_of(folder.path / "checkpoint.safetensors")
    _require_vacant(out, weights)
    architecture, details = resolve_architecture(str(folder.path))
    geometry = details["input"]
    shape = [geometry[axis] for axis in ("channels", "height", "width")]

    program, saved = deployment.as_program(network, shape), io.BytesIO()
    onnx_model = deployment.as_onnx(program)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It would ship this machine's paths.
    torch.export.save(program, saved)
    session, reloaded = deployment.open_session(onnx_model), torch.export.load(saved).module()
    difference = 0.0
    for batch in (1, 5):
        images = torch.rand(batch, *shape, generator=torch.Generator().manual_seed(batch))
        with torch.no_grad():
            expected = network(images).numpy()
            found = [
                reloaded(images).numpy(),
                session.run(None, {deployment.INPUT: images.numpy()})[0],
            ]
        error = float(np.abs(np.array(found) - expected).max())
        if not error <= _TOLERANCE * max(1.0, np.abs(expected).max()):
            raise RunError(f"The exported logits are off by {error:.3g}, so nothing was written.")
        difference = max(difference, error)

    description = {
        "format_version": files.FORMAT_VERSION,
        "space": architecture.space,
        "arch": architecture.text,
        "classes": details["classes"],
        "input": {"name": deployment.INPUT, "shape": ["batch", *shape], "dtype": "float32"},
        "output": {"name": deployment.OUTPUT, "shape": ["batch", len(details["classes"])]},
        "preprocessing": {
            "exif_transpose": True,
            "mode": "L" if geometry["channels"] == 1 else "RGB",
            "resize": "PIL.ImageOps.fit(image, (width, height), BILINEAR, bleed=border)",
            **{name: geometry[name] for name in ("width", "height", "border")},
            "divide_by": 255,
            "layout": "NCHW",
            "normalisation": "inside the model",
        },
        "params": count_parameters(network),
        "macs": count_macs(network, *shape),
        "latency_ms": deployment.latency_ms(session, shape),
        "latency_runtime": deployment.RUNTIME,
        "largest_logit_difference": difference,
        "checkpoint_sha256": weights,
    }
    out.mkdir(parents=True, exist_ok=True)
    # First, so that a repeat after a kill recognises the folder as this network's.
    files.write_json(out / "model.json", description)
    for name, content in (("model.onnx", onnx_model), ("model.pt2", saved.getvalue())):
        with files.replacing(out / name) as scratch:
            scratch.write_bytes(content)
    return description


def _require_vacant(out: Path, weights: str) -> None:
    if out.is_file():
        raise InputError(f"{out} is a file. Give --out a folder.")
    if any((out / name).exists() for name in _FILES):
        earlier = files.read_json(out / "model.json") if (out / "model.json").exists() else None
        if not isinstance(earlier, dict) or earlier.get("checkpoint_sha256") != weights:
            raise InputError(f"{out} holds another model. Use another --out, or move that one.")
