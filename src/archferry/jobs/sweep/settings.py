"""A sweep file: a job, its settings and what varies."""

import functools
import json
import math
import operator
import random
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

import archferry
from archferry.core.errors import InputError, unknown
from archferry.core.settings import Settings, assign, flatten, gather, read_yaml
from archferry.jobs.search_settings import Seed

MAX_RUNS = 10_000
"""Cells times seeds."""

Values = dict[str, Any]
Options = Annotated[list[Any], Field(min_length=1)]
StageName = Annotated[str, Field(pattern=r"^\w+$")]


class Range(Settings):
    """Where a random setting is drawn from. Both ends are included."""

    uniform: tuple[float, float] | None = None
    log_uniform: tuple[float, float] | None = None
    integer: tuple[int, int] | None = None
    choice: Options | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.model_dump(exclude_none=True)
        if len(given) != 1:
            raise ValueError(f"A random range takes one of: {', '.join(Range.model_fields)}.")
        low, high = self.uniform or self.log_uniform or self.integer or (0, 0)
        if low > high or (self.log_uniform and low <= 0):
            raise ValueError(f"{given} is no range. Write [low, high], above 0 for log_uniform.")
        return self

    def draw(self, name: str, sample: int) -> Any:
        """The same on every machine and Python, and whatever else the sweep varies."""
        share = random.Random(f"{name} {sample}").random()
        if options := self.choice or (self.integer and range(self.integer[0], self.integer[1] + 1)):
            return options[math.floor(share * len(options))]
        low, high = self.uniform or self.log_uniform or (0, 0)
        value = low + share * (high - low) if self.uniform else low * (high / low) ** share
        # Four digits keep a cell's name short, and let a user type the value.
        return min(max(float(f"{value:.4g}"), low), high)


class Asha(Settings):
    """Stops all but the best 1 / `reduction` of runs at `grace` steps, times each power of it."""

    grace: PositiveInt = 1
    reduction: Annotated[int, Field(ge=2)] = 3
    metric: str | None = None
    """A column that every step has. By default the job's validation score."""


class SweepSettings(Settings):
    """docs/clusters.md explains each setting."""

    may_grow = ("seeds",)

    job: Literal["adapt", "search", "meta-train", "train"]
    settings: Values = Field(default_factory=dict)
    grid: dict[str, Options] = Field(default_factory=dict)
    variants: dict[str, Values] = Field(default_factory=dict)
    random: dict[str, Range] = Field(default_factory=dict)
    samples: PositiveInt = 1
    seeds: list[Seed] = Field([0], min_length=1)
    then: dict[StageName, Values] = Field(default_factory=dict)
    metric: str | None = None
    mode: Literal["max", "min"] | None = None
    asha: Annotated[
        Asha | None, BeforeValidator(lambda v: {} if v is True else None if v is False else v)
    ] = None
    cpus: Annotated[float, Field(gt=0)] = 1
    gpus: Annotated[float, Field(ge=0)] | None = None
    parallel: PositiveInt | None = None
    retries: NonNegativeInt = 3
    address: str | None = None
    autoscaling: bool | None = None

    @property
    def may_change(self) -> tuple[str, ...]:  # type: ignore[override]
        """A sweep resumes as long as its cells stay the same, which its plan checks."""
        return tuple(flatten(self.model_dump(exclude={"job", "seeds"})))

    @model_validator(mode="after")
    def _check(self) -> Self:
        runs = math.prod(map(len, self.grid.values())) * max(1, len(self.variants))
        runs *= self.samples * len(self.seeds)
        if runs > MAX_RUNS:
            raise ValueError(
                f"The sweep has {runs:,} runs, and the limit is {MAX_RUNS:,} (cells times seeds). "
                "Vary less, or draw `samples` from `random` ranges."
            )
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"The seeds are {self.seeds}. List each once.")
        if self.samples > 1 and not self.random:
            raise ValueError("`samples` counts draws from `random`, which is empty. Add a range.")
        if any(value > 1 and value % 1 for value in (self.cpus, self.gpus or 0)):
            raise ValueError("Above 1, Ray takes only whole `cpus` and `gpus`. Round them.")
        in_variants = {name for values in self.variants.values() for name in values}
        for name in [*self.grid, *self.random]:
            if (
                sum(name in group for group in (self.settings, self.grid, self.random, in_variants))
                > 1
            ):
                raise ValueError(
                    f"{name!r} is varied and also given elsewhere. Keep one: a single value of a "
                    f"grid is grid.{name}=[VALUE]."
                )
        return self


def sweep_settings(
    config: str | Path | Mapping[str, Any], overrides: Values, assignments: Iterable[str] = ()
) -> SweepSettings:
    """`config` is a file, a shipped sweep's name or a dict. An override may be a job's setting."""
    values = dict(config) if isinstance(config, Mapping) else read_yaml(_find(str(config)))
    for name, value in overrides.items():
        values = assign(values, _addressed(name), value)
    for assignment in assignments:
        name = assignment.partition("=")[0].strip().replace("-", "_")
        value = functools.reduce(operator.getitem, name.split("."), gather(None, {}, [assignment]))
        values = assign(values, _addressed(name), value)
    return SweepSettings.create(**json.loads(json.dumps(values, default=_plain)))


def _plain(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, range | np.ndarray | np.generic):
        return np.asarray(value).tolist()
    raise InputError(
        f"A sweep cannot keep {value!r:.80}. Use numbers, text and lists, and name your own task, "
        "space or searcher as module:name."
    )


def shipped_sweeps() -> dict[str, Path]:
    """A wheel holds tune_configs/ inside the package, and a checkout at its root."""
    package = Path(archferry.__file__).parent
    checkout = package.parent.name == "src"
    folder = (package.parents[1] if checkout else package) / "tune_configs"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def _find(name: str) -> Path:
    if Path(name).is_file() or Path(name).suffix:
        return Path(name)
    if name not in (shipped := shipped_sweeps()):
        raise InputError(f"{unknown('sweep', name, shipped)} Or give a YAML file.")
    return shipped[name]


def _addressed(name: str) -> str:
    return name if name.partition(".")[0] in SweepSettings.model_fields else f"settings.{name}"
