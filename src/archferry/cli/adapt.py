"""`archferry adapt`."""

import shlex
from typing import Annotated

from typer import Argument, Option

from archferry.cli import options
from archferry.cli.console import results
from archferry.cli.epochs import describe, showing_epochs

_ACCURACIES = {
    "source_valid_acc": "source",
    "target_valid_acc": "target",
    "discriminator_valid_acc": "discriminator",
}


def adapt(
    out: options.Out,
    source: Annotated[str | None, Argument(help="Images that are cheap to search on.")] = None,
    target: Annotated[str | None, Argument(help="Images that the cell must suit.")] = None,
    alpha: Annotated[
        float | None, Option(help="Weight of the source loss, 0 to 1 (default 0.5).")
    ] = None,
    beta: Annotated[
        float | None, Option(help="The source's share of all images (default: use every image).")
    ] = None,
    gamma_schedule: Annotated[
        str | None, Option(help="Gradient reversal: exponential (default), cosine or off.")
    ] = None,
    labels: Annotated[
        str | None, Option(help="shared, rot1 or rot4 (default: shared if the classes agree).")
    ] = None,
    preset: Annotated[str | None, Option(help="small (default), full or paper.")] = None,
    epochs: Annotated[int | None, Option(help="Default: the preset's.")] = None,
    seed: options.Seed = None,
    device: options.Device = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Search a cell on SOURCE images so that it suits TARGET images (AdaptNAS).

    Images are a folder, an .npz file, or the built-in digits and digits-m.
    """
    from archferry.core.settings import gather
    from archferry.jobs.adapt import AdaptSettings, run_adapt

    flags = {"source": source, "target": target, "alpha": alpha, "beta": beta, "labels": labels}
    flags |= {"gamma_schedule": gamma_schedule, "preset": preset, "epochs": epochs}
    flags |= {"seed": seed, "device": device}
    settings = AdaptSettings.create(**gather(config, flags, assignments))
    with showing_epochs(settings.epochs, _ACCURACIES | {"gamma": "gamma"}) as on_step:
        result = run_adapt(settings, out, on_step)
    results.print(result.architecture.text)
    results.print(f"Supernet validation accuracy: {describe(result.final, _ACCURACIES)}")
    if (distance := result.final["a_distance"]) is not None:
        results.print(f"Distance between the domains: {distance:.2f} (0 is alike, 2 is separable)")
    command = ["archferry", "train", str(out), settings.target, "--out", f"{out}-trained"]
    results.print(f"Train it with: {shlex.join(command)}")
