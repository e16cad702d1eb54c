"""`archferry export`: a trained network as files that need no archferry, checked against it."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from archferry.core import files
from archferry.core.errors import InputError, RunError
from archferry.core.run_folder import RunFolder
from archferry.jobs.trained_network import read_trained, require_finished

if TYPE_CHECKING:
    from archferry.trainers.blueprint import Blueprint

_FILES = ("model.onnx", "model.pt2", "model.json")
_TOLERANCE = 1e-3
"""On a logit, as a share of the largest one; on a detection's score; on a corner, of the side."""
_DETECTIONS_TO_MATCH = 0.9
"""Rounding may tip a near tie in suppression or ranking, which swaps a box for another."""

Outputs = Sequence[np.ndarray]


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

    blueprint, checkpoint = read_trained(run)
    require_finished(run, checkpoint)
    weights = files.digest_of(folder.path / "checkpoint.safetensors")
    _require_vacant(out, weights)
    network, shape = blueprint.deployed(checkpoint["trainer"]["network"]), blueprint.shape
    # Suppression goes image by image, and an exported graph has no loop over a batch.
    any_batch = blueprint.kind != "detection"
    outputs = _outputs(blueprint)

    program, saved = deployment.as_program(network, shape, any_batch), io.BytesIO()
    onnx_model = deployment.as_onnx(program, [port["name"] for port in outputs], any_batch)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It would ship this machine's paths.
    torch.export.save(program, saved)
    session, reloaded = deployment.open_session(onnx_model), deployment.open_program(saved)

    def arrays(result: Any) -> Outputs:
        return [each.numpy() for each in ([result] if torch.is_tensor(result) else result)]

    differences = []
    for seed, batch in enumerate((1, 3 if any_batch else 1)):
        images = torch.rand(batch, *shape, generator=torch.Generator().manual_seed(seed))
        with torch.no_grad():
            expected, from_program = arrays(network(images)), arrays(reloaded(images))
        for found in (from_program, session.run(None, {deployment.INPUT: images.numpy()})):
            differences.append(
                _logit_difference(expected, found)
                if any_batch
                else _score_difference(expected, found, max(shape))
            )

    description = {
        "format_version": files.FORMAT_VERSION,
        "space": blueprint.architecture.space,
        "arch": blueprint.architecture.text,
        "kind": blueprint.kind,
        "classes": blueprint.classes,
        "input": {"name": deployment.INPUT, "shape": ["batch" if any_batch else 1, *shape]}
        | {"dtype": "float32"},
        **({"output": outputs[0]} if len(outputs) == 1 else {"outputs": outputs}),
        "preprocessing": _preprocessing(blueprint),
        "params": count_parameters(network),
        "macs": count_macs(network, *shape),
        "latency_ms": deployment.latency_ms(session, shape),
        "latency_runtime": deployment.RUNTIME,
        f"largest_{'logit' if any_batch else 'score'}_difference": max(differences),
        "checkpoint_sha256": weights,
    }
    out.mkdir(parents=True, exist_ok=True)
    # First, so that a repeat after a kill recognises the folder as this network's.
    files.write_json(out / "model.json", description)
    for name, content in (("model.onnx", onnx_model), ("model.pt2", saved.getvalue())):
        with files.replacing(out / name) as scratch:
            scratch.write_bytes(content)
    return description


def _outputs(blueprint: "Blueprint") -> list[dict[str, Any]]:
    if blueprint.kind == "detection":
        from archferry.networks.detector import DETECTIONS

        return [
            {"name": "boxes", "shape": [1, DETECTIONS, 4], "meaning": "left, top, right, bottom"},
            {"name": "scores", "shape": [1, DETECTIONS], "meaning": "falling; 0 is padding"},
            {"name": "labels", "shape": [1, DETECTIONS], "meaning": "indices into classes"},
        ]
    pixels = blueprint.shape[1:] if blueprint.kind == "segmentation" else ()
    return [{"name": "logits", "shape": ["batch", len(blueprint.classes), *pixels]}]


def _preprocessing(blueprint: "Blueprint") -> dict[str, Any]:
    geometry = blueprint.input
    resize = "PIL.ImageOps.pad(image, (width, height), BILINEAR, centering=(0, 0))"
    if blueprint.kind == "classification":
        resize = "PIL.ImageOps.fit(image, (width, height), BILINEAR, bleed=border)"
    return {
        "exif_transpose": True,
        "mode": "L" if geometry.channels == 1 else "RGB",
        "resize": resize,
        **{name: getattr(geometry, name) for name in ("width", "height", "border")},
        "divide_by": 255,
        "layout": "NCHW",
        "normalisation": "inside the model",
    }


def _logit_difference(expected: Outputs, found: Outputs) -> float:
    error = float(np.abs(found[0] - expected[0]).max())
    if not error <= _TOLERANCE * max(1.0, np.abs(expected[0]).max()):
        raise RunError(f"The exported logits are off by {error:.3g}, so nothing was written.")
    return error


def _score_difference(expected: Outputs, found: Outputs, side: int) -> float:
    """The largest among the detections that have the same label and box in both."""
    (boxes, scores, labels), (other_boxes, other_scores, other_labels) = (
        [output[0] for output in outputs] for outputs in (expected, found)
    )
    is_near = np.abs(boxes[:, None] - other_boxes).max(2) <= _TOLERANCE * side
    is_same = is_near & (labels[:, None] == other_labels)
    errors = np.where(is_same, np.abs(scores[:, None] - other_scores), np.inf).min(1)[scores != 0]
    matched = errors[errors <= _TOLERANCE]
    if len(matched) < _DETECTIONS_TO_MATCH * len(errors):
        raise RunError(
            f"The exported detector finds only {len(matched)} of the trained one's {len(errors)} "
            "boxes, so nothing was written."
        )
    return float(matched.max(initial=0))


def _require_vacant(out: Path, weights: str) -> None:
    if out.is_file():
        raise InputError(f"{out} is a file. Give --out a folder.")
    if any((out / name).exists() for name in _FILES):
        earlier = files.read_json(out / "model.json") if (out / "model.json").exists() else None
        if not isinstance(earlier, dict) or earlier.get("checkpoint_sha256") != weights:
            raise InputError(f"{out} holds another model. Use another --out, or move that one.")
