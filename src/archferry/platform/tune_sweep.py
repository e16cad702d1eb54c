"""Schedules a sweep's runs as Ray Tune trials."""

import json
import logging
import math
import os
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from archferry.core.errors import InputError, RunError, unknown
from archferry.core.trial_log import Row
from archferry.jobs.sweep.job import Sweep
from archferry.jobs.sweep.plan import SweepPlan
from archferry.jobs.sweep.run import Run, require_storage
from archferry.jobs.sweep.settings import SweepSettings
from archferry.platform.cluster import environment, ray_at
from archferry.platform.resources import Request, WaitNotice, can_grow, usable_gpus
from archferry.platform.workplace import Workplace

logger = logging.getLogger(__name__)

_AUTOSCALER_DEMAND = 64
"""Runs that wait for room at a time, and so ask an autoscaler for nodes."""
_TUNE_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner at any verbosity.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # Only rungs carry ASHA's metric.
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # A snapshot is never restored, and grows with every trial.
}


def schedule(sweep: Sweep, runs: list[Run]) -> None:
    settings = sweep.plan.settings
    with ray_at(settings.address):
        wanted = usable_gpus(max(cell.gpus for cell in sweep.plan.cells))
        request = Request(settings.cpus, wanted if settings.gpus is None else settings.gpus)
        autoscaling = can_grow() if settings.autoscaling is None else settings.autoscaling
        remedy = "Lower `cpus` or `gpus`, or --set autoscaling=true if such nodes will come."
        room = request.require_room(remedy, autoscaling)
        _require_same_view(sweep, request)
        waiting = max(room, _AUTOSCALER_DEMAND * autoscaling)
        with (
            tempfile.TemporaryDirectory(prefix="archferry-tune-") as scratch,
            environment(_TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(waiting)}),
            _quiet_tune(),
            _deferred_interrupts() as interrupted,
        ):
            recorder = _Recorder(sweep, WaitNotice(request), interrupted)
            with suppress(_Interrupted):
                tune.run(
                    _trainable(sweep.storage, sweep.step_metric),
                    resources_per_trial={"cpu": request.cpus, "gpu": request.gpus},
                    search_alg=_Queue(runs),
                    num_samples=len(runs),
                    scheduler=_asha(sweep),
                    max_concurrent_trials=settings.parallel,
                    max_failures=settings.retries,
                    raise_on_failed_trial=False,
                    reuse_actors=True,
                    callbacks=[recorder],
                    storage_path=scratch,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                    verbose=0,
                )


def _trainable(storage: str, metric: str) -> Any:
    workplace = Workplace.here()

    def archferry_run(config: dict[str, str]) -> None:
        _execute(_run_of(config), storage, metric, workplace)

    return archferry_run


def _run_of(config: dict[str, str]) -> Run:
    return Run(**json.loads(config["run"]))


def _execute(run: Run, storage: str, metric: str, workplace: Workplace) -> None:
    def publish(rows: list[Row]) -> None:
        rung = {}
        if len(rows) in run.rungs:
            if metric not in rows[-1]:
                raise unknown("ASHA metric", metric, rows[-1])
            if rows[-1][metric] is not None:
                rung = {"rung": len(rows), "score": rows[-1][metric]}
        tune.report({"rows": rows, **rung})

    workplace.enter()
    # By default a run that ASHA stops has two seconds to save, or the next run here is dropped.
    os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = "600"
    try:
        tune.report({"rows": run.execute(storage, publish), "finished": True, "done": True})
    except (InputError, RunError) as error:
        # Another try would end the same way.
        tune.report({"error": str(error), "done": True})
    except Exception as error:
        tune.report({"error": f"{type(error).__name__}: {error}"})
        raise


class _Queue(tune.search.Searcher):
    """Hands out the runs as JSON text, in which Tune finds no search space of its own."""

    def __init__(self, runs: list[Run]) -> None:
        super().__init__()
        self._runs = iter(runs)

    def suggest(self, trial_id: str) -> dict[str, str]:
        return {"run": json.dumps(asdict(next(self._runs)))}

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        pass


class _Interrupted(Exception):
    """Tune releases its trials' resources after an exception, but not after Ctrl-C."""


class _Recorder(tune.Callback):
    def __init__(self, sweep: Sweep, notice: WaitNotice, interrupted: threading.Event) -> None:
        self._sweep, self._notice, self._interrupted = sweep, notice, interrupted
        self._live: dict[Trial, Run] = {}
        self._errors: dict[Trial, str] = {}

    def on_trial_start(self, trial: Trial, **_: Any) -> None:
        self._live[trial] = _run_of(trial.config)
        self._errors.pop(trial, None)
        self._sweep.begin(self._live[trial])

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **_: Any) -> None:
        run = self._live[trial]
        if "error" in result and result["done"]:
            self._sweep.fail(run, result["error"])
        elif "error" in result:
            self._errors[trial] = result["error"]
        else:
            outcome = "finished" if "finished" in result else "stopped" if result["done"] else None
            # Taken out, since Tune keeps every trial's last result.
            self._sweep.update(run, result.pop("rows"), outcome)
            # Only failures in a row count, so a long run outlives any number of pre-emptions.
            trial.run_metadata.num_failures = 0

    def on_trial_error(self, trial: Trial, **_: Any) -> None:
        died = "Its worker died on every try. It may crash or need more memory."
        self._live.pop(trial, None)
        self._sweep.fail(_run_of(trial.config), self._errors.pop(trial, died))

    def on_trial_complete(self, trial: Trial, **_: Any) -> None:
        self._live.pop(trial, None)

    def on_trial_recover(self, trial: Trial, **_: Any) -> None:
        if run := self._live.pop(trial, None):
            cause = self._errors.get(trial, "its worker was lost")
            logger.info(f"Resuming {run.cell} with seed {run.seed}: {cause}.")

    def on_step_end(self, **_: Any) -> None:
        self._sweep.save(now=self._interrupted.is_set())
        self._notice.observe(working=bool(self._live))
        if self._interrupted.is_set():
            # Tune would wait for their epochs to end. A run resumes from any moment.
            for trial in self._live:
                ray.kill(trial.temporary_state.ray_actor)
            raise _Interrupted


def _asha(sweep: Sweep) -> ASHAScheduler | None:
    """It is shown the earlier runs' scores, so that a resumed sweep keeps its standards."""
    asha, steps = sweep.plan.settings.asha, max(cell.steps for cell in sweep.plan.cells)
    if asha is None or not (rungs := sweep.rungs(steps)):
        return None
    mode = "min" if sweep.plan.minimizes(sweep.step_metric) else "max"
    scheduler = ASHAScheduler(
        "rung", "score", mode, steps, asha.grace, asha.reduction, stop_last_trials=False
    )
    for folder, rung, score in sweep.table.scores(sweep.step_metric, rungs):
        if math.isfinite(score):
            earlier = SimpleNamespace(trial_id=folder)
            scheduler.on_trial_add(None, earlier)
            scheduler.on_trial_result(None, earlier, {"rung": rung, "score": score})
    return scheduler


def _require_same_view(sweep: Sweep, request: Request) -> None:
    """Every node that could take a run must see the storage, and the data that the driver saw."""
    if not sweep.plan.settings.address and len(ray.nodes()) == 1:
        return
    look = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_problem_here)
    arguments = Workplace.here(), sweep.storage, sweep.plan.settings, sweep.plan.identities()
    looks = [
        (node, look.options(scheduling_strategy=only_there).remote(*arguments))
        for node in request.nodes()
        for only_there in [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)]
    ]
    for node, answer in looks:
        try:
            problem = ray.get(answer)
        except ray.exceptions.RaySystemError as error:
            problem = f"{error}\nInstall the same archferry on every node."
        except ray.exceptions.RayTaskError as error:
            problem = f"{error.cause!r}\nInstall the same archferry on every node."
        except ray.exceptions.RayError:
            continue  # The node is gone, and will take no run.
        if problem:
            raise InputError(f"On the node {node['NodeManagerHostname']}: {problem}")


def _problem_here(
    workplace: Workplace, storage: str, settings: SweepSettings, identities: list[str]
) -> str | None:
    workplace.enter()
    try:
        require_storage(storage)
        if SweepPlan.of(settings).identities() != identities:
            return (
                "The data differs from the driver's. Give every node the same files. For a search "
                "on images, also set `device`, on which its default recipe depends."
            )
    except (InputError, RunError, OSError) as error:
        return str(error)
    return None


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set the event, and are raised after the block. A second one is at once."""
    interrupted = threading.Event()

    def note(*_: Any) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    is_main = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) * is_main
    }
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if interrupted.is_set():
        raise KeyboardInterrupt


@contextmanager
def _quiet_tune() -> Iterator[None]:
    """Tune logs each failure with its traceback. Ours are rows of the results."""
    rays = logging.getLogger("ray")
    level = rays.level
    rays.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="ray")
            yield
    finally:
        rays.setLevel(level)
