"""Spaces out saves, so that they take a small share of the time however large they grow."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

WORK_PER_SAVE = 10
"""Work at least this many times as long as a save takes before saving again."""


class Pace:
    def __init__(self, least_pause_s: float = 0.0) -> None:
        self._least_pause_s = least_pause_s
        self._next = time.perf_counter() + least_pause_s

    @property
    def due(self) -> bool:
        return time.perf_counter() >= self._next

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        now = time.perf_counter()
        self._next = now + max(self._least_pause_s, WORK_PER_SAVE * (now - started))
