"""The settings of `search`, `meta-train` and `compare`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from archferry.core.settings import Settings
from archferry.core.user_code import names_user_code
from archferry.jobs.searcher_spec import SearcherSpec
from archferry.spaces.registry import load_space
from archferry.tasks.loading import names_images
from archferry.trainers.recipes import Device, Recipe, check_for_some_kind, with_recipe_for

Seed = Annotated[int, Field(ge=0, lt=2**31)]

_WHERE = ("workers", "address", "device", "training.workers", "training.micro_batch_size")
"""Settings that say where and how the work runs, and not what it is."""


def label(value: Any) -> Any:
    """What stands in config.yaml for a Python object that was passed in place of a name."""
    if value is None or isinstance(value, str | Mapping):
        return value
    if isinstance(value, Path | int | float):
        return str(value)
    name = getattr(value, "__name__", None) or getattr(value, "name", None)
    return f"<{name if isinstance(name, str) else type(value).__name__}>"


def _checked_searcher(name: str) -> str:
    if not name.startswith("<"):
        SearcherSpec.parse(name)
    return name


def _as_list(value: Any) -> Any:
    return (
        [part for part in map(str.strip, value.split(",")) if part]
        if isinstance(value, str)
        else value
    )


Label = Annotated[str, BeforeValidator(label)]
SearcherName = Annotated[Label, AfterValidator(_checked_searcher)]


class TaskSettings(Settings):
    """How TASK is read."""

    space: Annotated[str | dict[str, list[Any]] | None, BeforeValidator(label)] = None
    reward: str | None = None
    minimize: bool | None = None
    decisions: Annotated[list[str] | None, BeforeValidator(_as_list)] = None
    epochs: PositiveInt | None = None
    device: Device | None = None
    training: dict[str, Any] = Field(default_factory=dict)
    """For images: any settings of `train`, for each candidate."""
    max_images: Annotated[int, Field(ge=2)] | None = None
    accept_edits: bool = False
    """On resuming, keep results that an earlier version of your objective or searcher made."""

    @field_validator("space")
    @classmethod
    def _check_space(cls, space: Any) -> Any:
        if isinstance(space, str) and not (space.startswith("<") or names_user_code(space)):
            load_space(space)
        return space

    @field_validator("training")
    @classmethod
    def _check_training(cls, training: dict[str, Any]) -> dict[str, Any]:
        check_for_some_kind(training)
        return training

    def task_options(self, space: Any = None) -> dict[str, Any]:
        """The keywords of `load_task`. `space` is the object, if one was passed."""
        options = self.model_dump(
            include={"space", "reward", "minimize", "decisions", "max_images"}
        )
        options["training"] = self.training | self.model_dump(
            include={"epochs", "device"}, exclude_none=True
        )
        return options if space is None else options | {"space": space}


class SearchSettings(TaskSettings):
    may_grow = ("budget",)
    may_change = ("task", "agent", "retry_failed", "accept_edits", *_WHERE)

    task: Label
    searcher: SearcherName = "catch"
    agent: Label | None = None
    budget: PositiveInt = 50
    """For images on a CPU, 10 unless it is given."""
    seed: Seed = 0
    retry_failed: bool = False
    """On resuming, give the failed evaluations back to the budget."""
    max_params: PositiveInt | None = None
    max_latency_ms: PositiveFloat | None = None
    latency_table: Label | None = None
    """A table to read latencies from, in place of measuring them."""
    latency_column: str | None = None
    latency_target_ms: PositiveFloat | None = None
    """Makes the reward `reward * (latency / target) ** latency_exponent`."""
    latency_exponent: Annotated[float, Field(le=0)] = -0.07
    workers: PositiveInt = 1
    address: str | None = None
    """Of a Ray cluster for the workers. By default they run on this machine."""

    @model_validator(mode="after")
    def _check_training_suits_the_images(self) -> Self:
        if self.training and (images := names_images(self.task)):
            Recipe.create(**with_recipe_for(images[0], self.task_options()["training"]))
        return self


class MetaTrainSettings(TaskSettings):
    may_grow = ("budget",)
    may_change = ("sources", "accept_edits", *_WHERE)

    sources: list[Label] = Field(min_length=1)
    searcher: SearcherName = "catch"
    budget: PositiveInt = 250
    """Evaluations of each source task."""
    seed: Seed = 0
    workers: PositiveInt = 1
    address: str | None = None
    """Of a Ray cluster for the workers. By default they run on this machine."""


class CompareSettings(TaskSettings):
    may_grow = ("budget", "seeds", "searchers")
    may_change = ("tasks", "sources", "accept_edits", *_WHERE, "score")

    tasks: list[Label] = Field(min_length=1)
    searchers: Annotated[list[SearcherName], BeforeValidator(_as_list), Field(min_length=1)]
    seeds: PositiveInt = 100
    budget: PositiveInt = 50
    sources: list[Label] | None = None
    """The tasks to transfer from, less the one being searched. By default, `tasks`."""
    source_budget: Annotated[int, Field(ge=0)] = 250
    agents: PositiveInt = 10
    """Independent meta-trainings per task and searcher. Seed s uses agent s modulo this."""
    score: str | None = None
    """Another column to judge the results by. No searcher sees it."""
    workers: PositiveInt | None = None
    """By default one for each CPU, unless the comparison is small."""
    address: str | None = None
