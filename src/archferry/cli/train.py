"""`archferry train`."""

from typing import Annotated

from typer import Argument, Option

from archferry.cli import options
from archferry.cli.console import results
from archferry.cli.epochs import describe, showing_epochs
from archferry.data.kinds import SCORE_TITLES, SCORES

ARCHITECTURE_HELP = (
    "A run folder, an architecture.json, a NAS-Bench-201 string, Genotype(...) text, "
    "or a published name such as darts-v2."
)
RECIPE_HELP = (
    "quick (default, for any kind of data), nb201, cifar, imagenet, or imagenet-, coco- or "
    "cityscapes- followed by partial or full."
)
DATA_HELP = "Class folders, COCO data, images with masks, an .npz file, digits or digits-m."


def train(
    out: options.Out,
    architecture: Annotated[str | None, Argument(help=ARCHITECTURE_HELP)] = None,
    data: Annotated[str | None, Argument(help=DATA_HELP)] = None,
    recipe: Annotated[str | None, Option(help=RECIPE_HELP)] = None,
    epochs: Annotated[int | None, Option(help="Default: the recipe's.")] = None,
    backbone_from: Annotated[
        str | None, Option(metavar="RUN", help="Start from this trained run's backbone.")
    ] = None,
    workers: Annotated[
        int | None, Option(help="GPUs or processes that share each batch, on Ray (default 1).")
    ] = None,
    address: Annotated[
        str | None, Option(help="A Ray cluster for the workers: auto or HOST:PORT.")
    ] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Train ARCHITECTURE on DATA, and score it once on the test images."""
    from archferry.core.settings import gather
    from archferry.jobs.train import TrainSettings, run_train

    flags = {"architecture": architecture, "data": data, "recipe": recipe, "epochs": epochs}
    flags |= {"backbone_from": backbone_from, "workers": workers, "address": address}
    flags |= {"seed": seed, "device": device}
    settings = TrainSettings.create(**gather(config, flags, assignments))

    from archferry.api import venue_for

    score = SCORES[settings.kind]
    scores = {f"{split}_{score}": split for split in ("train", "valid")}
    with showing_epochs(settings.epochs, {"train_loss": "loss"} | scores) as on_step:
        result = run_train(settings, out, on_step, venue_for(settings))
    if found := describe(result.final, scores | {f"test_{score}": "test"}):
        results.print(f"{SCORE_TITLES[score]} after epoch {result.final['epoch']}: {found}")
    results.print(f"The network and its metrics are in {out}")
