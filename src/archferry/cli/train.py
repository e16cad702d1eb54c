"""`archferry train`."""

from typing import Annotated

from typer import Argument, Option

from archferry.cli import options
from archferry.cli.console import results
from archferry.cli.epochs import describe, showing_epochs

ARCHITECTURE_HELP = (
    "A run folder, an architecture.json, a NAS-Bench-201 string, Genotype(...) text, "
    "or a published name such as darts-v2."
)
_ACCURACIES = {"train_acc": "train", "valid_acc": "valid"}


def train(
    out: options.Out,
    architecture: Annotated[str | None, Argument(help=ARCHITECTURE_HELP)] = None,
    data: Annotated[
        str | None, Argument(help="A folder, an .npz file, digits or digits-m.")
    ] = None,
    recipe: Annotated[str | None, Option(help="quick (default), cifar, imagenet or nb201.")] = None,
    epochs: Annotated[int | None, Option(help="Default: the recipe's.")] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Train ARCHITECTURE from scratch on DATA, and score it once on the test images."""
    from archferry.core.settings import gather
    from archferry.jobs.train import TrainSettings, run_train

    flags = {"architecture": architecture, "data": data, "recipe": recipe, "epochs": epochs}
    flags |= {"seed": seed, "device": device}
    settings = TrainSettings.create(**gather(config, flags, assignments))
    with showing_epochs(settings.epochs, {"train_loss": "loss"} | _ACCURACIES) as on_step:
        result = run_train(settings, out, on_step)
    accuracies = describe(result.final, _ACCURACIES | {"test_acc": "test"})
    results.print(f"Accuracy after epoch {result.final['epoch']}: {accuracies}")
    results.print(f"The network and its metrics are in {out}")
