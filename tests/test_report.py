import os
import shutil
import subprocess

import pandas as pd
import pytest

import archferry
from archferry.analysis.drawings import draw_architecture
from archferry.analysis.pareto import pareto_front
from archferry.analysis.plots import plot_best_so_far

HOSTILE = "<script>document.title='ran'</script> $x^$ =1+1"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    def score(choices):
        if choices["n"] == 0:
            raise ValueError(HOSTILE)
        return archferry.Outcome(choices["n"], {"latency_ms": choices["n"] % 3})

    runs = tmp_path_factory.mktemp("runs")
    task = archferry.FunctionTask(
        archferry.ChoiceSpace({"n": range(6), "t": [HOSTILE]}), score, HOSTILE
    )
    for searcher in ("random", "catch-paper"):
        archferry.search(task, searcher=searcher, out=runs / searcher)
    archferry.compare(task, searchers="random,evolution", seeds=3, budget=4, out=runs / "compare")
    archferry.train("darts-v2", "digits", runs / "train", epochs=1, cells=3, channels=2)
    archferry.adapt(
        "digits",
        "digits-m",
        runs / "adapt",
        epochs=2,
        steps_per_epoch=1,
        channels=2,
        evaluation_images=40,
    )
    return archferry.report(runs, runs / "report.html")


def test_conclusions_come_first_and_names_stay_text(page):
    html = page.read_text()
    top = html[: html.index("<h2")]
    for words in (
        "The best of 2 searches",
        "reached a reward of 5",
        "1 of 6 evaluations failed",
        "random against evolution",
        "supernet",
        "test",
    ):
        assert words in top
    assert "<script" not in html
    assert "ValueError: &lt;script&gt;" in html


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_names_as_text(page, tmp_path):
    command = ["chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        [*command, "--dump-dom", page.as_uri()], capture_output=True, text=True
    ).stdout
    assert "<title>archferry report</title>" in dom
    assert "On &lt;script&gt;document.title='ran'" in dom
    assert dom.count("<img") >= 10


def test_only_a_report_is_replaced(page, cli, tmp_path):
    (tmp_path / "notes.html").write_text("mine")
    run = page.parent / "random"
    assert cli("report", run, "--out", tmp_path / "notes.html").code == 2
    assert (tmp_path / "notes.html").read_text() == "mine"
    assert [cli("report", run, "--out", tmp_path / "r.html").code for _ in range(2)] == [0, 0]


def test_many_runs_read_as_one_table(page):
    rows = archferry.read_results(page.parent)
    counts = rows["run"].map(os.path.basename).value_counts().to_dict()
    assert counts == {"compare": 24, "random": 6, "catch-paper": 6, "adapt": 2, "train": 1}


def test_many_searches_share_colours_and_a_bad_start_is_cut_off():
    trials = pd.DataFrame({"reward": [0, *range(80, 99)]})
    searches = {str(n): trials.assign(searcher="ab"[n % 2]) for n in range(12)}
    (axes,) = plot_best_so_far(searches).axes
    assert [text.get_text() for text in axes.get_legend().texts] == ["a", "b"]
    assert 70 < axes.get_ylim()[0] < 81


def test_a_linked_run_is_reported(page, tmp_path):
    (tmp_path / "link").symlink_to(page.parent / "random")
    assert f"{tmp_path.name}/link" in archferry.report(tmp_path, tmp_path / "r.html").read_text()


def test_the_pareto_front():
    trials = pd.DataFrame({"params": [1, 2, 2, 3, 4, 5], "reward": [5, 7, 6, 7, None, 8]})
    assert list(pareto_front(trials).index) == [0, 1, 5]
    assert list(pareto_front(trials, minimize=True).index) == [0]


@pytest.mark.parametrize(
    ("space", "text", "labels"),
    [
        (
            "nb201",
            "|nor_conv_3x3~0|+|none~0|none~1|+|none~0|skip_connect~1|none~2|",
            {"nor_conv_3x3", "skip_connect"},
        ),
        ("graph", "gcn(0) gat(0) fc(1) fc(2)", {"gcn", "gat", "fc"}),
    ],
)
def test_a_drawing_names_the_operations(space, text, labels):
    drawn = {label.get_text() for label in draw_architecture(space, text).axes[0].texts}
    assert drawn - {"input", "output", *"1234"} == labels
