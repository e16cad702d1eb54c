"""`archferry export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from archferry.cli.console import results


def export(
    run: Annotated[Path, Argument(help="A folder that train wrote.")],
    out: Annotated[Path, Option(help="Folder for model.onnx, model.pt2 and model.json.")],
) -> None:
    """Export a trained network, check both files against it, and measure its latency."""
    from archferry.jobs import export as job

    model = job.export(run, out)
    difference = model.get("largest_logit_difference", model.get("largest_score_difference"))
    results.print(
        f"{len(model['classes'])} classes, {model['params']:,} parameters, "
        f"{model['latency_ms']:.3g} ms ({model['latency_runtime']}).\n"
        f"Both files match the trained network to {difference:.1g}. "
        f"They are in {out}, with the preprocessing in model.json."
    )
