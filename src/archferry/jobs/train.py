"""`archferry train`: train an architecture on labelled images, and score it once on test images."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from pydantic import model_validator

from archferry.core.run_folder import RunFolder
from archferry.jobs.architecture_file import resolve_architecture, write_architecture
from archferry.jobs.trained_network import carried_weights, require_backbone_of
from archferry.jobs.training_run import (
    NameOrPath,
    OnStep,
    TrainingResult,
    precision_of,
    write_splits,
)
from archferry.trainers.recipes import Recipe, with_recipe_for

if TYPE_CHECKING:
    from archferry.trainers.loop import Checkpoint, Checkpoints
    from archferry.trainers.plan import Plan

logger = logging.getLogger(__name__)


class TrainSettings(Recipe):
    may_change = ("data", "device", "resident_gb", "micro_batch_size", "workers", "address")

    architecture: NameOrPath
    data: NameOrPath
    backbone_from: NameOrPath | None = None
    """A finished `train` run of the same architecture, whose backbone's weights are the start."""
    address: str | None = None
    """Of a Ray cluster for the workers. By default they run on this machine."""

    _asked: frozenset[str] = frozenset()

    @model_validator(mode="wrap")
    @classmethod
    def _note_what_was_asked(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        settings = validate(values)
        # A quick recipe is chosen by the data, so its values are not the user's.
        is_quick = settings.recipe.startswith("quick")
        settings._asked = frozenset(values if is_quick else settings.model_fields_set)
        return settings

    def asked_for(self, name: str) -> bool:
        """By that name, or by naming a recipe that sets it."""
        return name in self._asked

    @classmethod
    def _with_recipe(cls, values: dict[str, Any]) -> dict[str, Any]:
        return with_recipe_for(str(values.get("data", "")), values)


class Venue(Protocol):
    """Where a network is trained."""

    device: str
    workers: int
    precision: str | None
    """Known by the time of the first checkpoint."""

    def epochs(self, plan: "Plan", start: "Checkpoint | None") -> "Checkpoints":
        """Train from ``start`` to the last epoch, and yield each epoch's checkpoint."""


class ThisProcess:
    workers = 1

    def __init__(self, plan: "Plan") -> None:
        self._execution = plan.execution()
        self.device = str(self._execution.device)
        self.precision: str | None = precision_of(self._execution)

    def epochs(self, plan: "Plan", start: "Checkpoint | None") -> "Checkpoints":
        from archferry.trainers.loop import run_epochs

        return run_epochs(plan.trainer(self._execution), start, plan.score_each)


VenueFor = Callable[["Plan"], AbstractContextManager[Venue]]


def local_venue(plan: "Plan") -> AbstractContextManager[Venue]:
    return nullcontext(ThisProcess(plan))


def run_train(
    settings: TrainSettings,
    out: str | Path,
    on_step: OnStep | None = None,
    venue_for: VenueFor = local_venue,
) -> TrainingResult:
    from archferry.trainers.labelled_data import load_labelled, with_splits

    architecture, details = resolve_architecture(settings.architecture)
    # A run that is under way no longer needs the one that it started from.
    is_under_way = (Path(out) / "epochs.parquet").exists()
    if settings.backbone_from:
        if not is_under_way:
            require_backbone_of(architecture, settings.backbone_from)
        settings = _at_size_of(out if is_under_way else settings.backbone_from, settings)
    if "image_size" in details and details.get("kind", "classification") == settings.kind:
        settings = _ignoring_as_searched(_at_searched_size(settings, details), details)
    size = architecture.size(settings.scale, settings.cells, settings.channels)
    data = load_labelled(settings.data, settings.kind, settings.ignore_label)
    fingerprint = data.fingerprint()
    if data.test is None and settings.test_fraction > details.get("test_fraction", 1):
        logger.warning(
            f"The search held out test_fraction={details['test_fraction']}. If it read these "
            "images, this larger test split has some that chose the architecture, and flatters it."
        )
    data = with_splits(data, settings)

    from archferry.trainers.loop import keep_epochs
    from archferry.trainers.plan import Plan

    # Stored as resolved, so that config.yaml does not depend on another run's folder.
    resolved = {"architecture": architecture.text, "cells": size.cells, "channels": size.channels}
    settings = settings.model_copy(update=resolved)
    plan = Plan(architecture, data, settings)
    if settings.backbone_from and not is_under_way:
        plan = replace(plan, carried=carried_weights(settings.backbone_from, plan.blueprint))
    with (
        venue_for(plan) as venue,
        RunFolder.open(out, "train", settings, fingerprint, venue.device) as folder,
        plan.explaining_out_of_memory(),
        ExitStack() as stack,
    ):
        _announce(plan, venue)
        write_architecture(folder.path, architecture, **plan.blueprint.details())
        write_splits(folder, dict(data.splits()))

        def epochs(start: "Checkpoint | None") -> Iterator["Checkpoint"]:
            for checkpoint in stack.enter_context(closing(venue.epochs(plan, start))):
                if folder.info.get("precision") != venue.precision:
                    folder.record(precision=venue.precision)
                yield checkpoint

        rows = keep_epochs(epochs, plan.trainer_class.columns, folder, on_step)
    return TrainingResult(folder.path, architecture, rows)


def _announce(plan: "Plan", venue: Venue) -> None:
    geometry, size = plan.blueprint.input, plan.blueprint.size
    counts = ", ".join(f"{len(images):,} {name}" for name, images in plan.data.splits())
    team = f" with {venue.workers} workers" if venue.workers > 1 else ""
    if venue.workers < plan.recipe.workers:
        logger.info(f"A batch has too few images for {plan.recipe.workers} workers.")
    classes = plan.data.classes
    names = ", ".join(classes[:5]) + ", ..." * (len(classes) > 5)
    units = "blocks" if plan.architecture.space == "residual" else "cells"
    logger.info(
        f"{len(classes)} classes ({names}) at {geometry.height}x{geometry.width} pixels: {counts}."
        f"\nTraining {size.cells} {units} of {size.channels} channels with the "
        f"{plan.recipe.recipe} recipe on {venue.device}{team}."
    )


def _at_size_of(run: str | Path, settings: TrainSettings) -> TrainSettings:
    """Weights fit only the depth and width that they were trained at."""
    architecture, details = resolve_architecture(str(RunFolder(run).path))
    if architecture != resolve_architecture(settings.architecture)[0] or "size" not in details:
        return settings
    trained = {n: getattr(settings, n) or details["size"][n] for n in ("cells", "channels")}
    return settings.model_copy(update=trained)


def _at_searched_size(settings: TrainSettings, details: Mapping[str, Any]) -> TrainSettings:
    """A search's limits hold for the size that it searched at, so that size is the default."""
    searched = {**details["size"], **details.get("head", {}), "image_size": details["image_size"]}
    # No recipe sets the last two, and a carried backbone does.
    names = {name for name in searched if settings.asked_for(name)} | {"cells", "channels"}
    given = settings.model_dump(include=names, exclude_none=True)
    if any(value != searched[name] for name, value in given.items()):
        logger.info(
            "This is not the size that was searched, so parameters and latency will differ."
        )
    if given.get("scale", searched["scale"]) != searched["scale"]:
        return settings
    return settings.model_copy(update=searched | given)


def _ignoring_as_searched(settings: TrainSettings, details: Mapping[str, Any]) -> TrainSettings:
    label = details.get("ignore_label", settings.ignore_label)
    if label == settings.ignore_label or settings.asked_for("ignore_label"):
        return settings
    logger.info(f"Taking the search's ignore_label, {label}. --set ignore_label=N chooses another.")
    return settings.model_copy(update={"ignore_label": label})
