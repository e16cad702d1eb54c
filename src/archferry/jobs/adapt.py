"""`archferry adapt`: search a cell on a source domain so that it suits a target domain."""

import logging
from pathlib import Path
from typing import Any

from archferry.core.run_folder import RunFolder
from archferry.jobs.architecture_file import write_architecture
from archferry.jobs.training_run import NameOrPath, OnStep, TrainingResult, fit_in_folder
from archferry.spaces.architecture import Architecture
from archferry.trainers.recipes import SearchRecipe

logger = logging.getLogger(__name__)


class AdaptSettings(SearchRecipe):
    may_change = ("source", "target", "device", "resident_gb")

    source: NameOrPath
    target: NameOrPath


def adapt(
    source: str | Path, target: str | Path, out: str | Path, **settings: Any
) -> TrainingResult:
    """Run or resume an AdaptNAS search in ``out``. ``settings`` are those of `AdaptSettings`."""
    return run_adapt(AdaptSettings.create(source=source, target=target, **settings), out)


def run_adapt(
    settings: AdaptSettings, out: str | Path, on_step: OnStep | None = None
) -> TrainingResult:
    from archferry.data.load import load_images
    from archferry.trainers.domains import choose_labels, prepare_domains

    source_data, target_data = load_images(settings.source), load_images(settings.target)
    labels, reason = choose_labels(source_data, target_data, settings)
    source, target = prepare_domains(source_data, target_data, settings, labels)

    from archferry.trainers.adaptnas import AdaptNasTrainer
    from archferry.trainers.execution import Execution
    from archferry.trainers.loop import explaining_out_of_memory

    execution = Execution.choose(settings.device, settings.tuned)
    fingerprint = f"{source_data.fingerprint()}+{target_data.fingerprint()}"
    # Stored as resolved, so that naming the labels that were chosen anyway resumes the same run.
    settings = settings.model_copy(update={"labels": labels})
    with (
        RunFolder.open(out, "adapt", settings, fingerprint, str(execution.device)) as folder,
        explaining_out_of_memory("batch_size", "target_size", "channels", "resident_gb"),
    ):
        logger.info("Using %s labels, because %s.", labels, reason)
        for role, domain in (("Source", source), ("Target", target)):
            count = len(domain.weights) + len(domain.architecture)
            logger.info("%s: %s images of %d pixels.", role, f"{count:,}", domain.geometry.height)
        logger.info("Searching with the %s preset on %s.", settings.preset, execution.device)
        trainer = AdaptNasTrainer(source, target, labels, settings, execution)
        splits = source.splits("source_") | target.splits("target_")
        rows = fit_in_folder(trainer, folder, splits, on_step)
        architecture = Architecture("darts", rows[-1]["genotype"])
        write_architecture(folder.path, architecture)
    return TrainingResult(folder.path, architecture, rows)
