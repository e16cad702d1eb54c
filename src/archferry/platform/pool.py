"""Calls to one object's methods, spread over Ray actors that each hold a copy of it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from archferry.core.errors import InputError, RunError
from archferry.platform.cluster import local_ray

Call = tuple[Any, str, tuple[Any, ...]]


class _Holder:
    def __init__(self, target: Any) -> None:
        self._target = target

    def call(self, name: str, arguments: tuple[Any, ...]) -> Any:
        try:
            return getattr(self._target, name)(*arguments)
        except (InputError, RunError) as error:
            # Returned, since Ray would add a traceback to the message of a raised one.
            return error


@contextmanager
def call_pool(
    target: Any, workers: int
) -> Iterator[Callable[[Iterable[Call]], Iterator[tuple[Any, Any]]]]:
    """Yield a function from (key, method, arguments) calls to (key, result) pairs in any order.

    Ray starts with the first call, so a run with nothing left to do never starts it.
    """
    import ray

    actors: list[Any] = []

    def run(calls: Iterable[Call]) -> Iterator[tuple[Any, Any]]:
        if not actors:
            stack.enter_context(local_ray(workers))
            holder = ray.remote(num_cpus=1, max_restarts=3, max_task_retries=3)(_Holder)
            count = min(workers, int(ray.cluster_resources().get("CPU", 1)))
            actors.extend(holder.remote(target) for _ in range(count))
            stack.callback(lambda: [ray.kill(actor) for actor in actors])
        waiting, idle, running = iter(calls), list(actors), {}
        while True:
            for key, name, arguments in itertools.islice(waiting, len(idle)):
                actor = idle.pop()
                running[actor.call.remote(name, arguments)] = key, actor
            if not running:
                return
            (finished,), _ = ray.wait(list(running))
            key, actor = running.pop(finished)
            idle.append(actor)
            result = ray.get(finished)
            if isinstance(result, Exception):
                raise result
            yield key, result

    with ExitStack() as stack:
        yield run
