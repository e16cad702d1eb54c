"""What a `train` run hands on: its network, or its backbone's weights."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from archferry.core.errors import InputError
from archferry.core.run_folder import RunFolder
from archferry.jobs.architecture_file import resolve_architecture
from archferry.spaces.architecture import Architecture

if TYPE_CHECKING:
    from torch import Tensor

    from archferry.trainers.blueprint import Blueprint

logger = logging.getLogger(__name__)


def read_trained(run: str | Path) -> tuple["Blueprint", dict[str, Any]]:
    """A run's blueprint and its checkpoint."""
    folder = RunFolder(run)
    checkpoint = folder.load_checkpoint() if folder.job == "train" else None
    if checkpoint is None:
        raise _untrained(run)
    from archferry.trainers.blueprint import Blueprint

    return Blueprint.read(*resolve_architecture(str(folder.path))), checkpoint


def require_finished(run: str | Path, checkpoint: dict[str, Any]) -> None:
    if (epochs_done := len(checkpoint["rows"])) < RunFolder(run).config["epochs"]:
        raise InputError(
            f"{run} stopped after epoch {epochs_done}. Repeat its `train` to finish it."
        )


def load_network(run: str | Path) -> Any:
    """A `train` run's network at its last epoch: on the CPU, in evaluation mode.

    It is a classifier, a detector or a segmenter, and takes float NCHW images in 0..1.
    """
    blueprint, checkpoint = read_trained(run)
    return blueprint.deployed(checkpoint["trainer"]["network"])


load_classifier = load_network


def require_backbone_of(architecture: Architecture, run: str) -> None:
    """Needs no torch, so that it can come before anything slow."""
    if RunFolder(run).job != "train":
        raise _untrained(run)
    if (trained := resolve_architecture(str(RunFolder(run).path))[0]) != architecture:
        raise InputError(
            f"{run} trained another architecture, {trained.text}. Give that run as "
            "ARCHITECTURE too, or leave out --backbone-from."
        )


def _untrained(run: str | Path) -> InputError:
    return InputError(f"{run} holds no trained network. Run `archferry train` first.")


def carried_weights(run: str, blueprint: "Blueprint") -> dict[str, "Tensor"]:
    """The backbone and colour scaling of ``run``, under their names in ``blueprint``'s network."""
    import torch

    from archferry.networks.normalisation import plain_name

    source, checkpoint = read_trained(run)
    require_finished(run, checkpoint)

    def key(name: str) -> str:
        return plain_name(name).replace("backbone.body.", "backbone.")

    saved = {key(name): tensor for name, tensor in checkpoint["trainer"]["network"].items()}
    with torch.device("meta"):
        network = blueprint.build()
    # Behind another stem, or on images of other colours, the first convolution starts afresh.
    body = getattr(network.backbone, "body", network.backbone)
    first = next(layer for layer in body.modules() if isinstance(layer, torch.nn.Conv2d))
    optional = {id(parameter) for parameter in first.parameters()}
    needed = {id(parameter) for parameter in body.parameters()} - optional
    carried = {}
    for name, own in network.state_dict(keep_vars=True).items():
        found = saved.get(key(name)) if name.startswith(("backbone.", "standardise.")) else None
        if found is not None and found.shape == own.shape:
            carried[plain_name(name)] = found
        elif id(own) in needed:
            size = source.size
            raise InputError(
                f"{run} trained this architecture at another size. Add --set scale={size.scale} "
                f"--set cells={size.cells} --set channels={size.channels}."
            )
    if (source.norm == "group") != (blueprint.norm == "group"):
        logger.info(
            f"{run} used {source.norm} normalisation and this run uses {blueprint.norm}, so its "
            "weights are only a rough start. --set norm=NAME chooses."
        )
    return carried
