import bz2
import os
import pickle
import tarfile
from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import torch

import archferry

CELLS = [f"|{op}~0|+|none~0|none~1|+|none~0|none~1|none~2|" for op in ("none", "skip_connect")]


def schedule(index, epochs):
    """A record as the benchmarks lay it out. Each accuracy tells where it came from."""

    def run(seed, **splits):
        accuracies = {
            f"{s}@{epochs - 1}": np.float64(v + seed + epochs / 100) for s, v in splits.items()
        }
        fixed = {
            "params": 0.5,
            "flop": 7.0,
            "latency": [0.01, 0.03],
            "train_times": {0: 2.0, 1: 3.0},
        }
        return fixed | {"epochs": epochs, "eval_acc1es": {"x-valid@0": 1.0} | accuracies}

    results = {
        ("cifar100", s): run(s, **{"x-valid": 50 + index, "x-test": 60, "ori-test": 70})
        for s in (3, 1)
    }
    results["cifar10-valid", 1] = run(1, **{"x-valid": 80, "ori-test": 85})
    results["cifar10", 1] = run(1, **{"ori-test": 90})
    return {"arch_index": index, "arch_str": CELLS[index], "all_results": results}


@pytest.fixture
def simple(tmp_path):
    folder = tmp_path / "NATS-tss-simple"
    folder.mkdir()
    for index in (0, 1):
        record = OrderedDict({"12": schedule(index, 12), "200": schedule(index, 200)})
        (folder / f"{index:06d}.pickle.pbz2").write_bytes(bz2.compress(pickle.dumps(record)))
    return folder


def test_splits_and_schedules_stay_apart(simple, tmp_path, cli):
    assert cli("import", simple, "--out", tmp_path / "t.parquet").code == 0
    table = pd.read_parquet(tmp_path / "t.parquet").set_index(["task", "index"])
    columns = [
        "valid_acc",
        "test_acc",
        "valid_acc_12ep",
        "test_acc_12ep",
        "valid_acc_run0",
        "n_seeds",
    ]
    assert list(table.loc["cifar100", 1][columns]) == pytest.approx([55, 64, 53.12, 62.12, 54, 2])
    assert list(table.loc["cifar10-valid", 0][columns[:2]]) == [83, 93]
    assert (
        archferry.search(f"{tmp_path}/t.parquet:cifar100", searcher="random").best.arch == CELLS[1]
    )
    assert "new file" in cli("import", simple, "--out", tmp_path / "t.parquet").err


@pytest.mark.parametrize("zipped", [False, True])
def test_archive_and_pth_equal_the_folder(simple, tmp_path, zipped):
    with tarfile.open(tmp_path / "a.tar", "w:gz" if zipped else "w") as archive:
        archive.add(simple, simple.name)
    records = {i: {"less": schedule(i, 12), "full": schedule(i, 200)} for i in (0, 1)}
    benchmark = {"arch2infos": records, "evaluated_indexes": {0, 1}}
    torch.save(benchmark, tmp_path / "b.pth", _use_new_zipfile_serialization=zipped)
    files = (simple, tmp_path / "a.tar", tmp_path / "b.pth")
    first, *others = (
        archferry.import_table(f, tmp_path / f"{n}.parquet") for n, f in enumerate(files)
    )
    assert all(first.equals(other) for other in others)


def test_pickles_run_no_code_and_damage_is_named(simple, tmp_path, cli):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"arch2infos": MakesAFolder()}, tmp_path / "b.pth")
    (simple / "000001.pickle.pbz2").write_bytes(bz2.compress(pickle.dumps(MakesAFolder())))
    for file in (simple, tmp_path / "b.pth"):
        assert "not plain data" in cli("import", file, "--out", tmp_path / "t.parquet").err
    (simple / "000001.pickle.pbz2").write_bytes(bz2.compress(b"x" * 999)[:-5])
    assert "Download it again" in cli("import", simple, "--out", tmp_path / "t.parquet").err
    assert {path.name for path in tmp_path.iterdir()} == {simple.name, "b.pth"}
