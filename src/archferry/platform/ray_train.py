"""One network trained by several Ray Train workers, for `train` and for a search's candidates.

Checkpoints travel to the driver, which alone writes the run folder. So the nodes need to share
only the images.
"""

import functools
import io
import logging
import queue
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from archferry.core.errors import InputError, RunError
from archferry.core.space import Design
from archferry.core.task import Outcome
from archferry.jobs.training_run import precision_of
from archferry.platform.cluster import cpus_each, ray_at, usable_cpus
from archferry.platform.resources import Request, WaitNotice, can_grow, usable_gpus
from archferry.platform.workplace import Workplace

if TYPE_CHECKING:
    from archferry.tasks.images import ImageTask
    from archferry.trainers.loop import Checkpoint, Checkpoints
    from archferry.trainers.plan import Plan

logger = logging.getLogger(__name__)

_RESTARTS = 3
_POLL_S = 5


@dataclass(frozen=True)
class _Started:
    epochs_done: int
    precision: str


_News = _Started | bytes | Exception | None
"""The workers' start or restart, a checkpoint, what stopped them, or the end."""


class _Launcher:
    """An actor that runs Ray Train, and holds the checkpoint from which restarted workers go on.

    Ray Train's controller and workers end with it, and their logs stay out of the user's terminal.
    """

    def __init__(self, checkpoint: bytes | None) -> None:
        self._checkpoint = checkpoint
        # Bounded, so that checkpoints cannot pile up behind a slow disk.
        self._news: queue.Queue[_News] = queue.Queue(1)

    def run(self, workers: int, request: Request, work: dict[str, Any]) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="archferry-train-") as unused:
                work |= {"launcher": ray.get_runtime_context().current_actor}
                _trainer(workers, request, work, unused).fit()
        except Exception as error:
            cause = str(error).strip().splitlines()[-1]
            self.tell(RunError(f"The workers kept failing: {cause}"))
        else:
            self.tell(None)

    def checkpoint(self) -> bytes | None:
        return self._checkpoint

    def tell(self, news: _News) -> None:
        if isinstance(news, bytes):
            self._checkpoint = news
        self._news.put(news)

    def next_news(self) -> _News:
        return self._news.get()


def _trainer(workers: int, request: Request, work: dict[str, Any], storage: str) -> Any:
    from ray.train import BackendConfig, FailureConfig, RunConfig, ScalingConfig
    from ray.train.backend import Backend
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    class NodeWideGpus(Backend):
        """NCCL takes the direct path only between GPUs that a process can see."""

        share_cuda_visible_devices = True

    class Config(BackendConfig):
        backend_cls = NodeWideGpus

    resources = {"CPU": request.cpus} | ({"GPU": request.gpus} if request.gpus else {})
    return DataParallelTrainer(
        _work,
        train_loop_config=work | {"on_gpu": bool(request.gpus)},
        backend_config=Config(),
        scaling_config=ScalingConfig(
            num_workers=workers, use_gpu=bool(request.gpus), resources_per_worker=resources
        ),
        run_config=RunConfig(storage_path=storage, failure_config=FailureConfig(_RESTARTS)),
    )


def _work(config: dict[str, Any]) -> None:
    """What each worker runs: the loop of a single device."""
    config["workplace"].enter()

    from archferry.platform.process_group import join_team
    from archferry.trainers.loop import run_epochs

    launcher, plan = config["launcher"], ray.get(config["plan"])
    team, device = join_team(config["on_gpu"])

    def tell(news: _News) -> None:
        ray.get(launcher.tell.remote(news))

    # Another try would end in the same way, so these go to the driver and not to Ray Train.
    try:
        with plan.explaining_out_of_memory(config["prefix"]):
            trainer = plan.trainer(plan.execution(str(device)), team)
            saved = ray.get(launcher.checkpoint.remote())
            start = None if saved is None else _unpack(saved)
            if team.rank == 0:
                tell(_Started(len(start["rows"]) if start else 0, precision_of(trainer.execution)))
            for checkpoint in run_epochs(trainer, start, plan.score_each):
                if team.rank == 0:
                    tell(_pack(checkpoint))
    except (InputError, RunError) as error:
        tell(error)
    except FileNotFoundError as error:
        tell(RunError(f"A worker finds no {error.filename}. Put it where every node sees it."))


def _pack(checkpoint: "Checkpoint") -> bytes:
    import torch

    torch.save(checkpoint, packed := io.BytesIO())
    return packed.getvalue()


def _unpack(packed: bytes) -> "Checkpoint":
    """On the CPU, since the driver may have no GPU."""
    import torch

    return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True)


class _Training:
    """The driver's side of one launcher. ``prefix`` leads the names of settings in messages."""

    def __init__(
        self, plan: "Plan", request: Request, start: "Checkpoint | None" = None, prefix: str = ""
    ) -> None:
        self._request, self._workers = request, plan.useful_workers
        self.needs = Request(request.cpus * self._workers, request.gpus * self._workers)
        free = ray.available_resources()
        self._had_room = self.needs.room_on({"Resources": free}) > 0
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        # Beside `run` and `next_news`, every worker of every try may be waiting in `tell`.
        threads = 2 + self._workers * (_RESTARTS + 1)
        launcher = ray.remote(num_cpus=0, max_concurrency=threads, scheduling_strategy=here)
        self._launcher = launcher(_Launcher).remote(start and _pack(start))
        work = {"plan": ray.put(plan), "workplace": Workplace.here(), "prefix": prefix}
        self._launcher.run.remote(self._workers, request, work)
        self.pending = self._launcher.next_news.remote()
        self.precision: str | None = None
        self.checkpoint, self.is_done = start, False
        self.launched = time.perf_counter()

    @property
    def is_waiting(self) -> bool:
        """For other work to make room, or for nodes. Workers that are still starting are not."""
        room = sum(map(self._request.room_on, self._request.nodes()))
        return room < self._workers or not (self._had_room or self.precision)

    def hear(self) -> bool:
        """Wait for the `pending` news, and say whether it was a checkpoint."""
        try:
            news = ray.get(self.pending)
        except ray.exceptions.RayError as error:
            raise RunError(f"Ray Train was lost: {str(error).splitlines()[0]}") from None
        if isinstance(news, Exception):
            raise news
        self.is_done = news is None
        if isinstance(news, _Started):
            if self.precision:
                logger.info(f"A worker was lost. Going on after epoch {news.epochs_done}.")
            self.precision = news.precision
        elif news is not None:
            self.checkpoint = _unpack(news)
        if not self.is_done:
            self.pending = self._launcher.next_news.remote()
        return isinstance(news, bytes)

    def close(self) -> None:
        ray.kill(self._launcher)


def _next_to_hear(trainings: list[_Training]) -> _Training:
    notice = WaitNotice(trainings[0].needs)
    while True:
        for ready in ray.wait([training.pending for training in trainings], timeout=_POLL_S)[0]:
            return next(training for training in trainings if training.pending == ready)
        notice.observe(not all(training.is_waiting for training in trainings))


def _request_for(device: str | None, workers: int, cpus: int) -> tuple[Request, int | None]:
    """What a worker takes, and how many teams of ``workers`` fit. None if the cluster can grow."""
    # Ray counts Apple's GPU too, on which NCCL does not run.
    usual = usable_gpus(float(sys.platform != "darwin"))
    request = Request(cpus, usual if device is None else float(device != "cpu"))
    autoscaling = can_grow()
    remedy = "Use fewer workers, another --device or another cluster."
    room = request.require_room(remedy, autoscaling)
    if room < workers and not autoscaling:
        raise InputError(
            f"{workers} workers of {request} each do not fit: there is room for {room}. {remedy}"
        )
    return request, None if autoscaling else room // workers


class _Workers:
    def __init__(self, workers: int, request: Request) -> None:
        self.workers, self._request = workers, request
        self.device = "cuda" if request.gpus else "cpu"
        self.precision: str | None = None

    def epochs(self, plan: "Plan", start: "Checkpoint | None") -> "Checkpoints":
        if start and len(start["rows"]) >= plan.recipe.epochs:
            return
        with closing(_Training(plan, self._request, start)) as training:
            while not training.is_done:
                if _next_to_hear([training]).hear() and training.checkpoint:
                    self.precision = training.precision
                    yield training.checkpoint


@contextmanager
def ray_venue(plan: "Plan", address: str | None) -> Iterator[_Workers]:
    workers = plan.useful_workers
    cpus = cpus_each(workers, address)
    with ray_at(address, max(workers, usable_cpus())):
        yield _Workers(workers, _request_for(plan.recipe.device, workers, cpus)[0])


class TeamExecutor:
    """Trains up to ``capacity`` candidates at once, each on a team of workers."""

    def __init__(self, task: "ImageTask", capacity: int, cpus: int) -> None:
        self._task, self._running = task, dict[_Training, Design]()
        workers = task.plan(next(task.space.designs())).useful_workers
        self._request, room = _request_for(task.recipe.device, workers, cpus)
        self.capacity = min(capacity, room or capacity)
        if self.capacity < capacity:
            logger.warning(f"Running {room} at a time, since each takes {workers} workers.")

    def submit(self, design: Design) -> None:
        plan = self._task.plan(design)
        self._running[_Training(plan, self._request, prefix="training.")] = design

    def next_finished(self) -> tuple[Design, Outcome]:
        while True:
            training = _next_to_hear(list(self._running))
            outcome = functools.partial(Outcome, seconds=time.perf_counter() - training.launched)
            try:
                training.hear()
            except (InputError, RunError) as error:
                return self._end(training), outcome(None, error=f"{type(error).__name__}: {error}")
            if training.is_done and training.checkpoint:
                return self._end(training), outcome(self._task.reward(training.checkpoint["rows"]))

    def close(self) -> None:
        for training in list(self._running):
            self._end(training)

    def _end(self, training: _Training) -> Design:
        training.close()
        return self._running.pop(training)
