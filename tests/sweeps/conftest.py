import sys
import time

import pytest

OBJECTIVES = '''
import os
import signal
import time
from pathlib import Path

import archferry


def _log(name, text):
    with open(name, "a") as file:
        file.write(f"{text}\\n")


def _count(name):
    return len(Path(name).read_text().splitlines()) if Path(name).exists() else 0


def plain(choices):
    _log("evaluations", choices)
    return choices["x"]


def halved(choices):
    return choices["x"] / 2


def nan(choices):
    return float("nan")


def odd_fails(choices):
    return 1 / (1 - choices["x"] % 2)


def late_metric(choices):
    _log("late", choices)
    late = {"late": 1, "step": 7} if _count("late") > 2 else {}
    return archferry.Outcome(choices["x"], late)


def crash(choices):
    os.kill(os.getpid(), signal.SIGKILL)


def crash_on_three(choices):
    return crash(choices) if choices["x"] == 3 else choices["x"]


def crash_after_each(choices):
    """Dies at every other call, once the evaluation before it has been reported."""
    _log("calls", choices)
    if _count("calls") % 2 == 0:
        crash(choices)
    time.sleep(0.6)
    return choices["x"]


def gated(choices):
    """Waits while as many evaluations are logged as the file `allowed` has bytes."""
    import ray

    waiting = Path(f"waiting-{os.getpid()}-{ray.get_runtime_context().get_node_id()}")
    while _count("evaluations") >= Path("allowed").stat().st_size:
        waiting.touch()
        time.sleep(0.05)
    waiting.unlink(missing_ok=True)
    return plain(choices)


def meeting(choices):
    """Returns only once two processes are evaluating at the same time."""
    Path(f"present-{os.getpid()}").touch()
    deadline = time.monotonic() + 120
    while len(list(Path().glob("present-*"))) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    where = {"pid": os.getpid(), "gpu": int(os.environ.get("CUDA_VISIBLE_DEVICES") or -1)}
    return archferry.Outcome(choices["x"], where)


class Loaded(archferry.Task):
    gpus = 0.5
    space = archferry.ChoiceSpace({"x": range(12)})

    def __init__(self, name):
        self.name = name

    def __setstate__(self, state):
        vars(self).update(state)
        _log("loads", f"{self.name} {os.getpid()}")

    def evaluate(self, design):
        return meeting(self.space.choices(design))


first, second = Loaded("first"), Loaded("second")


class Downwards(archferry.Searcher):
    def ask(self, taken):
        return tuple(max(0, size - 1 - len(taken)) for size in self.space.sizes)
'''


@pytest.fixture
def objectives(tmp_path, monkeypatch):
    """A module of the user's in the working folder. Its name is new, since workers keep modules."""
    name = f"objectives_{time.monotonic_ns()}"
    (tmp_path / f"{name}.py").write_text(OBJECTIVES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return name


@pytest.fixture
def searches(objectives):
    """A sweep of random searches over x = 0 to 3, with a cell for each named objective."""

    def config(*functions, values=range(4), budget=4, **more):
        settings = {"searcher": "random", "space": {"x": list(values)}, "budget": budget}
        variants = {name: {"task": f"{objectives}:{name}"} for name in functions}
        return {"job": "search", "settings": settings, "variants": variants} | more

    return config
