"""`archferry train`: train an architecture from scratch, and score it once on test images."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from archferry.core.errors import InputError
from archferry.core.run_folder import RunFolder
from archferry.jobs.architecture_file import resolve_architecture, write_architecture
from archferry.jobs.training_run import NameOrPath, OnStep, TrainingResult, fit_in_folder
from archferry.spaces.architecture import NetworkSize
from archferry.trainers.recipes import Recipe

if TYPE_CHECKING:
    from archferry.networks.classifier import Classifier

logger = logging.getLogger(__name__)


class TrainSettings(Recipe):
    may_change = ("data", "device", "resident_gb")

    architecture: NameOrPath
    data: NameOrPath


def train(
    architecture: str | Path, data: str | Path, out: str | Path, **settings: Any
) -> TrainingResult:
    """Run or resume a training in ``out``. ``settings`` are those of `TrainSettings`."""
    return run_train(TrainSettings.create(architecture=architecture, data=data, **settings), out)


def run_train(
    settings: TrainSettings, out: str | Path, on_step: OnStep | None = None
) -> TrainingResult:
    from archferry.data.load import load_images
    from archferry.data.splits import hold_out

    architecture, details = resolve_architecture(settings.architecture)
    settings = _at_searched_size(settings, details)
    size = architecture.size(settings.scale, settings.cells, settings.channels)
    data = load_images(settings.data)
    data.require_classes()
    fingerprint = data.fingerprint()
    data = hold_out(data, settings.valid_fraction, settings.test_fraction)

    from archferry.trainers.classification import ClassificationTrainer
    from archferry.trainers.execution import Execution
    from archferry.trainers.loop import explaining_out_of_memory

    execution = Execution.choose(settings.device, settings.tuned)
    # Stored as resolved, so that config.yaml does not depend on another run's folder.
    resolved = {"architecture": architecture.text, "cells": size.cells, "channels": size.channels}
    settings = settings.model_copy(update=resolved)
    with (
        RunFolder.open(out, "train", settings, fingerprint, str(execution.device)) as folder,
        explaining_out_of_memory("batch_size", "image_size", "channels", "resident_gb"),
    ):
        trainer = ClassificationTrainer(architecture, data, settings, execution)
        geometry, splits = trainer.geometry, dict(data.splits())
        counts = ", ".join(f"{len(images):,} {name}" for name, images in splits.items())
        logger.info(
            f"{len(data.classes)} classes at {geometry.height}x{geometry.width} pixels: {counts}.\n"
            f"Training {size.cells} cells of {size.channels} channels with the {settings.recipe} "
            f"recipe on {execution.device}."
        )
        write_architecture(
            folder.path,
            architecture,
            size=asdict(size),
            input=asdict(geometry),
            classes=data.classes,
        )
        rows = fit_in_folder(trainer, folder, splits, on_step)
    return TrainingResult(folder.path, architecture, rows)


def _at_searched_size(settings: TrainSettings, details: Mapping[str, Any]) -> TrainSettings:
    """A search's limits hold for the size that it searched at, so that size is the default."""
    if "image_size" not in details:
        return settings
    searched = {**details["size"], "image_size": details["image_size"]}
    given = settings.model_dump(include=settings.model_fields_set & searched.keys())
    if any(value != searched[name] for name, value in given.items()):
        logger.info(
            "This is not the size that was searched, so parameters and latency will differ."
        )
    if given.get("scale", searched["scale"]) != searched["scale"]:
        return settings
    return settings.model_copy(update=searched | {n: v for n, v in given.items() if v is not None})


def load_classifier(run: str | Path) -> "Classifier":
    """A `train` run's network at its last epoch: on the CPU, in evaluation mode."""
    from archferry.networks.classifier import Classifier

    folder = RunFolder(run)
    checkpoint = folder.load_checkpoint() if folder.job == "train" else None
    if checkpoint is None:
        raise InputError(f"{run} holds no trained network. Run `archferry train` first.")
    architecture, details = resolve_architecture(str(folder.path))
    channels = details["input"]["channels"]
    backbone = architecture.backbone(NetworkSize(**details["size"]), channels)
    network = Classifier(backbone, len(details["classes"]), [0.0] * channels, [1.0] * channels)
    saved = checkpoint["trainer"]["network"]
    network.load_state_dict({name: saved[name] for name in network.state_dict()})
    return network.eval()
