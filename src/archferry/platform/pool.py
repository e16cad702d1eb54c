"""Calls to objects' methods, spread over Ray actors that each keep a copy of the objects."""

import functools
import itertools
import logging
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray import cloudpickle

from archferry.core.errors import InputError, RunError
from archferry.core.space import Design
from archferry.core.task import Executor, Outcome, Task, measure
from archferry.jobs.compare import Call, RunCalls
from archferry.jobs.search import ExecutorFor
from archferry.platform.cluster import cpus_each, ray_at, usable_cpus
from archferry.platform.ray_train import TeamExecutor
from archferry.platform.resources import Request, WaitNotice, can_grow, usable_gpus
from archferry.platform.workplace import Workplace

logger = logging.getLogger(__name__)

_TRIES = 3


class WorkerLost(RunError):
    """A call's worker died on every try, so the call itself is the likely cause."""


class _Worker:
    def __init__(self, workplace: Workplace) -> None:
        workplace.enter()
        self._targets: dict[Any, Any] = {}

    def call(self, packed: list[Any], work: bytes) -> Any:
        """Both come as bytes, since the user's modules can be imported only in the workplace."""
        (reference,) = packed  # In a list, or Ray would fetch it for every call.
        try:
            if reference not in self._targets:
                self._targets[reference] = cloudpickle.loads(ray.get(reference))
        except Exception as error:
            return RunError(
                f"A worker cannot load the task ({type(error).__name__}: {error}). "
                "Put its code and data where every node sees them."
            )
        try:
            return cloudpickle.loads(work)(self._targets[reference])
        except (InputError, RunError) as error:
            # Returned, since Ray would add a traceback to the message of a raised one.
            return error


@dataclass(frozen=True)
class _Work:
    key: Any
    target: Any
    work: bytes
    tries: int = 0


class Pool:
    """Work goes only to actors that have started, so one that waits for room holds up nothing."""

    def __init__(self, workers: int, request: Request) -> None:
        autoscaling = can_grow()
        room = request.require_room("Ask for less, or use another cluster.", autoscaling)
        self.size = workers if autoscaling else min(workers, room)
        if self.size < workers:
            logger.warning(f"Running {self.size} at a time, since each takes {request}.")
        self.request = request
        self._actor_class = ray.remote(num_cpus=request.cpus, num_gpus=request.gpus)(_Worker)
        self._notice = WaitNotice(request)
        self._targets: dict[int, tuple[Any, Any]] = {}
        self._idle: list[Any] = []
        self._queue: deque[_Work] = deque()
        self._busy: dict[Any, tuple[Any, _Work | None]] = {}
        self._failed_starts = 0
        for _ in range(self.size):
            self._start_actor()

    def submit(self, key: Any, target: Any, work: Callable[[Any], Any]) -> None:
        """Have a worker call `work(target)`. Each worker loads a target once."""
        if id(target) not in self._targets:
            self._targets[id(target)] = target, ray.put(_pickled(target))
        self._queue.append(_Work(key, self._targets[id(target)][1], _pickled(work)))
        self._hand_out()

    def next_finished(self) -> tuple[Any, Any]:
        """A key with its result, or with the `InputError` or `RunError` in its place."""
        while True:
            self._hand_out()
            self._notice.observe(any(work for _, work in self._busy.values()))
            for finished in ray.wait(list(self._busy), timeout=1)[0]:
                actor, work = self._busy.pop(finished)
                try:
                    result = ray.get(finished)
                except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                    self._replace(actor, work, error)
                    if work and work.tries + 1 == _TRIES:
                        cause = "It may crash or need more memory."
                        return work.key, WorkerLost(f"Its worker died {_TRIES} times. {cause}")
                    continue
                self._idle.append(actor)
                self._failed_starts = 0
                if work:
                    self._hand_out()
                    return work.key, result

    def close(self) -> None:
        for actor in [*self._idle, *(actor for actor, _ in self._busy.values())]:
            ray.kill(actor)
        self._idle, self._busy = [], {}

    def _replace(self, actor: Any, work: _Work | None, error: Exception) -> None:
        ray.kill(actor)
        self._failed_starts += work is None
        if self._failed_starts > _TRIES * self.size:
            raise RunError(f"Workers cannot start. {error}") from None
        self._start_actor()
        if work and work.tries + 1 < _TRIES:
            logger.info("A worker was lost. Another takes over its work.")
            self._queue.appendleft(replace(work, tries=work.tries + 1))

    def _start_actor(self) -> None:
        actor = self._actor_class.remote(Workplace.here())
        self._busy[actor.__ray_ready__.remote()] = actor, None

    def _hand_out(self) -> None:
        while self._idle and self._queue:
            actor, work = self._idle.pop(), self._queue.popleft()
            self._busy[actor.call.remote([work.target], work.work)] = actor, work


def _pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise InputError(
            f"The task cannot be sent to workers ({error}). Open files and connections inside "
            "its function, or use one worker."
        ) from None


class _PoolExecutor:
    """Ray starts with the first design, so a search with nothing left to do never starts it."""

    def __init__(self, task: Task, capacity: int, pool: Callable[[], Pool]) -> None:
        self.capacity = capacity
        self._task, self._pool = task, functools.cache(pool)

    def submit(self, design: Design) -> None:
        self._pool().submit(design, self._task, functools.partial(measure, design=design))
        self.capacity = self._pool().size

    def next_finished(self) -> tuple[Design, Outcome]:
        design, result = self._pool().next_finished()
        if isinstance(result, WorkerLost):
            return design, Outcome(None, error=str(result))
        return design, _returned(result)


@contextmanager
def evaluation_pool(workers: int, address: str | None, team: int = 1) -> Iterator[ExecutorFor]:
    """Yield an `executor_for` whose workers serve one task after another.

    With a `team` above 1, each candidate that is trained on images has that many Ray Train workers.
    """
    cpus = cpus_each(workers * team, address)
    pool: Pool | None = None

    @functools.cache
    def start_ray() -> None:
        stack.enter_context(ray_at(address, max(workers * team, usable_cpus())))

    def executor_for(task: Any) -> AbstractContextManager[Executor]:
        if team == 1:
            return nullcontext(_PoolExecutor(task, workers, lambda: pool_for(task)))
        start_ray()
        return closing(TeamExecutor(task, workers, cpus))

    def pool_for(task: Task) -> Pool:
        nonlocal pool
        start_ray()
        request = Request(cpus, usable_gpus(task.gpus))
        if pool is None or pool.request != request:
            if pool:
                pool.close()
            pool = Pool(workers, request)
            stack.callback(pool.close)
        return pool

    with ExitStack() as stack:
        yield executor_for


@contextmanager
def call_pool(bench: Any, workers: int | None, address: str | None) -> Iterator[RunCalls]:
    """Yield a function from (key, method, arguments) calls to (key, result) pairs in any order.

    Ray starts with the first call. Without `workers`, there is one for each of its CPUs.
    """

    @functools.cache
    def started() -> Pool:
        stack.enter_context(ray_at(address, workers))
        gpus = usable_gpus(max(task.gpus for task in bench.tasks))
        pool = Pool(workers or int(ray.cluster_resources().get("CPU", 1)), Request(1, gpus))
        stack.callback(pool.close)
        return pool

    def run(calls: Iterable[Call]) -> Iterator[tuple[Any, Any]]:
        pool, waiting, running = started(), iter(calls), 0
        while True:
            for key, name, arguments in itertools.islice(waiting, pool.size - running):
                pool.submit(key, bench, operator.methodcaller(name, *arguments))
                running += 1
            if not running:
                return
            key, result = pool.next_finished()
            running -= 1
            yield key, _returned(result)

    with ExitStack() as stack:
        yield run


def _returned(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result
