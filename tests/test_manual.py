"""The manual's examples run as they are written, and quietly."""

import importlib
import logging
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image

from archferry.cli.main import app
from archferry.jobs.adapt import AdaptSettings
from archferry.jobs.search_settings import SearchSettings
from archferry.jobs.sweep.settings import SweepSettings
from archferry.jobs.train import TrainSettings

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
# These need a cluster or several workers.
NOT_QUICK = re.compile(r"--address|--workers|workers=")
# Python shows these kinds only to developers.
HIDDEN = (DeprecationWarning, PendingDeprecationWarning, ResourceWarning, ImportWarning)

TINY_ADAPT = {"epochs": 1, "steps_per_epoch": 1, "channels": 2, "evaluation_images": 16}
TINY_TRAIN = {"epochs": 1, "cells": 3, "channels": 2, "image_size": 8}
TINY_SWEEP = {"grid": {"alpha": [0.5], "beta": [0.5]}, "seeds": [0], "parallel": 1}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.S | re.M)


def commands(code):
    lines = (line for line in code.splitlines() if line.startswith("archferry "))
    return [shlex.split(line, comments=True)[1:] for line in lines]


def shrink(monkeypatch, settings_class, smaller):
    create = settings_class.create
    monkeypatch.setattr(settings_class, "create", lambda **given: create(**given | smaller(given)))


@pytest.fixture
def small_jobs(monkeypatch):
    """The examples that train keep their words, and get networks that take a moment."""

    def sweep(given):
        then = {stage: values | TINY_TRAIN for stage, values in given["then"].items()}
        return TINY_SWEEP | {"settings": given["settings"] | TINY_ADAPT, "then": then}

    shrink(monkeypatch, AdaptSettings, lambda _: TINY_ADAPT)
    shrink(monkeypatch, TrainSettings, lambda _: TINY_TRAIN)
    shrink(monkeypatch, SweepSettings, sweep)
    on_photos = {"budget": 2, "epochs": 1, "searcher": "catch-cold"}
    shrink(
        monkeypatch, SearchSettings, lambda given: on_photos if given["task"] == "photos" else {}
    )


def write_photos(folder):
    """Two classes, `web` and `factory`, each of which is also a data set of two classes."""
    pixels = iter(np.random.default_rng(0).integers(256, size=(80, 16, 16, 3), dtype=np.uint8))
    for place in ("web/cat", "web/dog", "factory/cat", "factory/dog"):
        (folder / place).mkdir(parents=True)
        for number in range(20):
            Image.fromarray(next(pixels)).save(folder / place / f"{number}.png")


def test_every_command_has_options_that_exist():
    known = typer.main.get_command(app).commands
    shown = [command for page in PAGES for _, code in blocks(page) for command in commands(code)]
    assert len(shown) > 20
    for name, *arguments in shown:
        known[name].make_context(name, arguments)


@pytest.mark.usefixtures("small_jobs")
@pytest.mark.parametrize(
    "page",
    [
        *("README", "searching", "images", "transfer", "adaptnas"),
        *("training", "clusters", "rllib", "results", "extending"),
    ],
)
def test_the_examples_run(page, cli, tmp_path, monkeypatch, recwarn, caplog):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos")
    importlib.import_module("ray")  # It sets up a logger whose records do not reach the root.
    monkeypatch.setattr(logging.getLogger("ray"), "propagate", True)
    names = {"__name__": "example"}
    for language, code in blocks(page):
        if language == "python" and not NOT_QUICK.search(code):
            exec(code, names)
        for arguments in commands(code) if not language else ():
            if not NOT_QUICK.search(shlex.join(arguments)):
                result = cli(*arguments)
                assert result.code == 0, result.err
    assert any((tmp_path / "runs").iterdir())
    assert not [str(w) for w in recwarn if not issubclass(w.category, HIDDEN)]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
