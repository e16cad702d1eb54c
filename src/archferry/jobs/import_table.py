"""`archferry import`: a benchmark's records as one Parquet table."""

import pickle
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from archferry.core.errors import InputError
from archferry.core.files import write_parquet
from archferry.tasks.benchmark_files import Record, read_records

# For each task, the (data set, split) of its test accuracy. `ori-test` is not used elsewhere:
# for CIFAR-100 and ImageNet16-120 it pools the validation and the test images.
_TEST_SPLITS = {
    "cifar10-valid": ("cifar10", "ori-test"),
    "cifar100": ("cifar100", "x-test"),
    "ImageNet16-120": ("ImageNet16-120", "x-test"),
}
_MOST_RUNS = 3
_DAMAGE = (
    *(pickle.UnpicklingError, tarfile.TarError, OSError, EOFError, RuntimeError),
    *(KeyError, IndexError, TypeError, ValueError, AttributeError),
)


def import_table(
    file: str | Path, out: str | Path, on_record: Callable[[int], None] = lambda _: None
) -> pd.DataFrame:
    """Write the table to `out`, which must be new, and return it."""
    file, out = Path(file), Path(out)
    if not file.exists():
        raise InputError(f"There is no file {file}. Check the path.")
    if out.exists() or out.suffix != ".parquet":
        raise InputError(f"Cannot write {out}. Give --out a new file whose name ends in .parquet.")
    rows: list[dict[str, Any]] = []
    try:
        for count, record in enumerate(read_records(file), start=1):
            rows += _rows(record)
            on_record(count)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"Cannot read {file} ({type(error).__name__}: {error}). Download it again from the "
            "benchmark's makers."
        ) from None
    if not rows:
        raise InputError(f"{file} holds no records such as 000284.pickle.pbz2. Check the path.")
    frame = pd.DataFrame(rows).sort_values(["task", "index"], ignore_index=True)
    if frame.duplicated(["task", "index"]).any():
        raise InputError(f"{file} holds more than one benchmark. Import each on its own.")
    out.parent.mkdir(parents=True, exist_ok=True)
    write_parquet(out, pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata())
    return frame


def _rows(record: Record) -> Iterator[dict[str, Any]]:
    *short, longest = sorted(record, key=int)
    arch = record[longest]["arch_str"]
    # The size space names a design by its five widths, which become its decision columns.
    widths = (
        {f"channels_{n}": int(w) for n, w in enumerate(arch.split(":"), 1)} if ":" in arch else {}
    )
    for task, (test_set, test_split) in _TEST_SPLITS.items():
        if not (runs := _runs(record[longest], task)):
            continue
        row = {"task": task, "arch": arch, "index": record[longest]["arch_index"], **widths}
        for epochs, suffix in [(longest, ""), *((epochs, f"_{int(epochs)}ep") for epochs in short)]:
            row[f"valid_acc{suffix}"] = _mean(_final(_runs(record[epochs], task), "x-valid"))
            row[f"test_acc{suffix}"] = _mean(_final(_runs(record[epochs], test_set), test_split))
        accuracies = _final(runs, "x-valid") + [np.nan] * _MOST_RUNS
        row |= {f"valid_acc_run{run}": accuracies[run] for run in range(_MOST_RUNS)}
        yield row | {
            "n_seeds": len(runs),
            "params_m": _mean([run["params"] for run in runs]),
            "flops_m": _mean([run["flop"] for run in runs]),
            "latency_s": _mean([_mean(run["latency"] or []) for run in runs]),
            "train_time_s": _mean(
                [sum(run["train_times"].values()) for run in runs if run["train_times"]]
            ),
        }


def _runs(schedule: dict[str, Any], data_set: str) -> list[dict[str, Any]]:
    results = schedule["all_results"]
    return [results[key] for key in sorted(results) if key[0] == data_set]


def _final(runs: list[dict[str, Any]], split: str) -> list[float]:
    return [run["eval_acc1es"].get(f"{split}@{run['epochs'] - 1}", np.nan) for run in runs]


def _mean(values: list[float]) -> float:
    known = [value for value in values if not np.isnan(value)]
    return float(np.mean(known)) if known else np.nan
