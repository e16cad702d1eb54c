import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

import archferry
from archferry import InputError
from archferry.core.run_folder import RunFolder
from archferry.networks.genotype import Genotype


def as_flags(settings):
    return [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]


def assert_same_state(first, second):
    states = [RunFolder(run).load_checkpoint()["trainer"] for run in (first, second)]
    for part in ("network", "architecture", "descent"):
        torch.testing.assert_close(states[0][part], states[1][part], rtol=0, atol=0)
    assert (first / "architecture.json").read_text() == (second / "architecture.json").read_text()


def test_search_then_train_then_inspect(cli, tmp_path, tiny_search, tiny_training):
    search, trained = tmp_path / "search", tmp_path / "trained"
    result = cli("adapt", "digits", "digits-m", "--out", search, *as_flags(tiny_search))
    assert "Using shared labels, because the class names agree" in result.err
    epochs = pd.read_parquet(search / "epochs.parquet")
    assert epochs["epoch"].tolist() == [1, 2]
    assert epochs.iloc[-1].notna().all()
    assert epochs["a_distance"].isna().tolist() == [True, False]
    genotype = Genotype.parse(result.out.splitlines()[0])
    assert str(genotype) == epochs["genotype"].iloc[-1]

    assert cli("train", search, "digits-m", "--out", trained, *as_flags(tiny_training)).code == 0
    facts = json.loads(cli("inspect", trained, "--json").out)
    assert (facts["arch"], facts["input_shape"]) == (str(genotype), [3, 16, 16])
    network = archferry.load_classifier(trained)
    assert facts["params"] == sum(parameter.numel() for parameter in network.parameters())


def test_a_killed_search_resumes_to_the_same_result(npz, tmp_path, tiny_search):
    source, target = npz("source"), npz("target", seed=1)
    settings = tiny_search | {"epochs": 3, "labels": "rot1", "shift": 0.2, "settling_share": 0.4}
    killed_in_the_second_epoch = f"""
import os, signal, sys
sys.modules["ray"] = sys.modules["gymnasium"] = None
import archferry
from archferry.trainers.adaptnas import AdaptNasTrainer
step = AdaptNasTrainer.weight_step
AdaptNasTrainer.weight_step = lambda self, pair, at: (
    os.kill(os.getpid(), signal.SIGKILL) if at > 1.5 else step(self, pair, at)
)
archferry.adapt({str(source)!r}, {str(target)!r}, {str(tmp_path / "killed")!r}, **{settings})
"""
    child = subprocess.run([sys.executable, "-c", killed_in_the_second_epoch])
    assert child.returncode == -signal.SIGKILL
    assert len(pd.read_parquet(tmp_path / "killed" / "epochs.parquet")) == 1
    moved = (tmp_path / "killed").rename(tmp_path / "moved")
    resumed = archferry.adapt(source, target, moved, **settings)
    whole = archferry.adapt(source, target, tmp_path / "whole", **settings)
    assert_same_state(resumed.path, whole.path)
    assert resumed.epochs.drop(columns="seconds").equals(whole.epochs.drop(columns="seconds"))


@pytest.mark.parametrize("layout", ["npz", "folders"])
def test_with_alpha_one_target_labels_change_nothing(npz, stripes, tmp_path, tiny_search, layout):
    images, labels = stripes(seed=1)

    def search(name, labels):
        target = npz(name, {"images": images, "labels": labels})
        if layout == "folders":
            target = tmp_path / name
            for image, label in zip(images, labels, strict=True):
                (folder := target / str(label)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(folder / f"{len(list(folder.iterdir()))}.png")
        out = tmp_path / f"{name}-run"
        return archferry.adapt(npz("source"), target, out, alpha=1, beta=0.7, **tiny_search)

    true, shuffled = (
        search("true", labels),
        search("mixed", np.random.default_rng(0).permutation(labels)),
    )
    assert_same_state(true.path, shuffled.path)
    assert true.final["target_valid_loss"] != shuffled.final["target_valid_loss"]


def test_beta_takes_a_stratified_sample_and_no_split_overlaps(npz, tmp_path, tiny_search):
    source, target = npz("source", count=120), npz("target", count=300)
    archferry.adapt(source, target, tmp_path / "run", beta=0.8, **tiny_search | {"epochs": 1})
    splits = pd.read_parquet(tmp_path / "run" / "splits.parquet")
    counts = splits.groupby(["split", "class"]).size()
    # 96 source images are left to train on, and 96 / (96 + 24) is 0.8.
    assert counts["source_weights"].tolist() == counts["source_architecture"].tolist() == [16] * 3
    assert counts["target_weights"].tolist() == counts["target_architecture"].tolist() == [4] * 3
    assert splits["image"].is_unique


@pytest.mark.parametrize(
    ("target", "reason"),
    [({"classes": 4}, "the classes differ"), ({"arrays": {"labels": None}}, "has no labels")],
)
def test_other_classes_sizes_and_channels_use_rotation(
    cli, npz, tmp_path, tiny_search, target, reason
):
    source, target = npz("source", channels=1), npz("target", side=16, **target)
    result = cli("adapt", source, target, "--out", tmp_path / "run", *as_flags(tiny_search))
    assert result.code == 0
    assert "Using rot1 labels" in result.err
    assert reason in result.err
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["labels"] == "rot1"


def test_an_unlabelled_target_can_borrow_the_sources_labels(npz, tmp_path, tiny_search):
    source, target = npz("source"), npz("target", {"labels": None})
    with pytest.raises(InputError, match="--alpha 1"):
        archferry.adapt(source, target, tmp_path / "run", labels="shared")
    run = archferry.adapt(source, target, tmp_path / "run", labels="shared", alpha=1, **tiny_search)
    assert run.final["target_valid_acc"] is None
    assert run.final["source_valid_acc"] is not None


def test_shared_classes_match_by_name_and_not_by_number(npz, stripes, tmp_path, tiny_search):
    source = npz("source", {"classes": ["a", "b", "c"]})
    same = npz("same", {"classes": ["a", "b", "c"]}, seed=1)
    other = npz("other", {"classes": ["c", "b", "a"], "labels": 2 - stripes()[1]}, seed=1)
    runs = [archferry.adapt(source, x, tmp_path / x.stem, **tiny_search) for x in (same, other)]
    assert_same_state(runs[0].path, runs[1].path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--alpha", "1.5"], "alpha=1.5 is not valid"),
        (["--alpha", "nan"], "alpha=nan is not valid"),
        (["--beta", "1"], "beta=1.0 is not valid"),
        (["--beta", "0.2"], "needs 192 target images"),
        (["--beta", "0.999"], "Choose beta from 0.5 to 0.923"),
        (["--labels", "shared"], "the classes differ (only in"),
        (["--preset", "smal"], "Did you mean 'small'?"),
        (["--device", "abacus"], "no device 'abacus'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, npz, tmp_path, flags, message):
    result = cli("adapt", npz("a"), npz("b", classes=4), "--out", tmp_path / "run", *flags)
    assert result.code == 2
    assert message in result.err
    assert not (tmp_path / "run").exists()


def test_settings_load_without_torch():
    program = """
import sys
import archferry.cli.main, archferry.jobs.adapt, archferry.jobs.inspect, archferry.jobs.train
assert not {"torch", "ray"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
