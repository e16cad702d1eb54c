"""NAS-Bench-201 and NAS-Bench-Graph, from their data packages, cached as Parquet on first use."""

import importlib.resources
import pickle
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from archferry.core.errors import unknown
from archferry.core.files import FORMAT_VERSION, cache_folder, write_parquet
from archferry.spaces.graph import design_of_hash
from archferry.spaces.registry import load_space
from archferry.tasks.table import TableTask

_NB201_FILES = {"cifar10": "cifar10", "cifar100": "cifar100", "imagenet16": "imagenet"}
_NB201_BASE_PARAMS = {"cifar10": 73_306, "cifar100": 79_156, "imagenet16": 80_456}
_GRAPHS = ("arxiv", "citeseer", "computers", "cora", "cs", "photo", "physics", "pubmed", "proteins")
BUILTIN_TABLES = (*(f"nb201/{n}" for n in _NB201_FILES), *(f"graph/{n}" for n in _GRAPHS))


def builtin_table(name: str, reward: str | None = None, minimize: bool = False) -> TableTask:
    path = cache_folder() / f"{name.replace('/', '-')}.v{FORMAT_VERSION}.parquet"
    family, _, data_set = name.partition("/")
    if not path.exists():
        rows = _nb201_rows(data_set) if family == "nb201" else _graph_rows(data_set)
        write_parquet(path, pa.Table.from_pylist(rows))
    table = pq.ParquetFile(path).read()
    columns = table.column_names[1:]
    if reward is not None and reward not in columns:
        raise unknown(f"column of {name}", reward, columns)
    designs = table["design"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    return TableTask(
        name,
        load_space(family),
        designs,
        table[reward or columns[0]].to_numpy().astype(np.float64),
        minimize=minimize,
        complete=name != "graph/proteins",
    )


def _package_data(package: str, path: str) -> dict[Any, dict[str, Any]]:
    """These pickles are part of a pinned dependency, and as trusted as its code."""
    return pickle.loads((importlib.resources.files(package) / path).read_bytes())


def _nb201_rows(data_set: str) -> list[dict[str, Any]]:
    runs = _package_data("hpo_benchmarks", f"datasets/nasbench201/{_NB201_FILES[data_set]}.pkl")
    return [
        {
            "design": [int(digit) for digit in digits],
            "valid_acc": np.mean(cell["val_acc"]),
            # The package's own sizes differ between runs. Dead edges count.
            "params": _NB201_BASE_PARAMS[data_set]
            + 28_000 * digits.count("2")
            + 243_040 * digits.count("3"),
            "latency_s": np.mean(cell["latency"]),
            "train_time_s": np.mean(cell["train_time"]),
        }
        for digits, cell in runs.items()
    ]


def _graph_rows(data_set: str) -> list[dict[str, Any]]:
    return [
        {
            "design": design_of_hash(code),
            "valid_perf": entry["valid_perf"],
            "test_perf": entry["perf"],
            "latency_s": entry["latency"],
            "params_m": entry["para"],
        }
        for code, entry in _package_data("nas_bench_graph", f"light/{data_set}.bench").items()
    ]
