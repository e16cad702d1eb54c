"""From a sweep file to its cells, each checked against its data."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from archferry.core.errors import InputError, unknown
from archferry.core.settings import Settings
from archferry.core.space import option_key
from archferry.jobs.edits import Code
from archferry.jobs.search import digest
from archferry.jobs.sweep.kinds import KINDS, Inputs, Inspector, Kind
from archferry.jobs.sweep.settings import SweepSettings, Values
from archferry.tasks.table_columns import lower_is_better
from archferry.trainers.recipes import refuse_numbered_gpu

HANDED = "$run"
"""In a follow-up's settings: the folder of the run that it follows."""

_SWEEP_OWN = {
    "seed": "List the sweep's `seeds` instead.",
    "workers": "Runs go side by side instead; `parallel` limits how many.",
    "address": "Give the sweep's own --address.",
}


@dataclass(frozen=True)
class Cell:
    name: str
    varied: Values
    """Its columns in the results."""
    values: Values
    """The job's settings, but for the seed."""
    then: dict[str, Values]
    steps: int
    identity: str
    """Changes with any setting or data that would make its results other ones."""
    inputs: Inputs
    code: Code
    gpus: float
    step_metric: str
    final_metric: str
    """The validation score of the last thing to run."""


@dataclass(frozen=True)
class SweepPlan:
    settings: SweepSettings
    cells: list[Cell]

    @classmethod
    def of(cls, settings: SweepSettings) -> "SweepPlan":
        """Raises `InputError` for the first cell that could not run."""
        kind, inspector = KINDS[settings.job], Inspector()
        if settings.then and not kind.follow_up:
            raise InputError(f"Nothing follows `{settings.job}`. Leave out `then`.")
        if settings.asha and settings.job == "meta-train":
            raise InputError("Meta-training has no score until it ends. Leave out `asha`.")
        points = dict(_points(settings))
        columns = list(dict.fromkeys(name for point in points.values() for name in point))
        cells = []
        for name, point in points.items():
            try:
                cells.append(_cell(name, point, columns, settings, inspector))
            except InputError as error:
                raise InputError(f"In the cell {name}: {error}" if point else str(error)) from None
        return cls(settings, cells)

    @property
    def kind(self) -> Kind:
        return KINDS[self.settings.job]

    @property
    def metric(self) -> str:
        """What ranks the cells."""
        return self.settings.metric or self.cells[0].final_metric

    def minimizes(self, metric: str) -> bool:
        if self.settings.mode and metric == self.metric:
            return self.settings.mode == "min"
        if metric.endswith("reward"):
            return self.cells[0].inputs.minimize
        return bool(lower_is_better(metric.rpartition(".")[2]))

    @property
    def code(self) -> Code:
        return {name: digest for cell in self.cells for name, digest in cell.code.items()}

    def identities(self) -> list[str]:
        return [cell.identity for cell in self.cells]


def _points(settings: SweepSettings) -> Iterator[tuple[str, Values]]:
    """Each cell's name, and the settings in which it differs."""
    for name, options in settings.grid.items():
        if len(set(map(_text, options))) < len(options):
            raise InputError(f"The grid lists {name} as {options}. List each value once.")
    variants = [({"variant": name}, values) for name, values in settings.variants.items()]
    draws = [
        {name: spread.draw(name, sample) for name, spread in settings.random.items()}
        for sample in range(settings.samples)
    ]
    grid = [
        dict(zip(settings.grid, options, strict=True))
        for options in itertools.product(*settings.grid.values())
    ]
    for (variant, fixed), point, drawn in itertools.product(variants or [({}, {})], grid, draws):
        named = variant | point | drawn
        name = " ".join(f"{setting}={_text(value)}" for setting, value in named.items())
        yield name or "default", named | fixed


def _text(value: Any) -> str:
    return value if isinstance(value, str) else option_key(value)


def _cell(
    name: str, point: Values, columns: list[str], sweep: SweepSettings, inspector: Inspector
) -> Cell:
    kind = KINDS[sweep.job]
    given = sweep.settings | point
    variant = {"variant": given.pop("variant")} if sweep.variants else {}
    settings = kind.with_length(_checked(kind, given, sweep.seeds[0]))
    resolved = settings.model_dump(mode="json")
    inputs = kind.inspect(inspector, settings, None)
    parts, gpus = [_lasting(settings, kind.length), inputs.fingerprint], inputs.gpus
    then, final_metric, code = {}, kind.metric(settings), inputs.code
    for stage, values in sweep.then.items():
        follow_up = KINDS[str(kind.follow_up)]
        inherited = {"searcher": resolved["searcher"]} if sweep.job == "meta-train" else {}
        then[stage] = {str(follow_up.takes): HANDED, **inherited}
        try:
            then[stage] |= {key: _referenced(value, resolved) for key, value in values.items()}
            checked = _checked(follow_up, then[stage], sweep.seeds[0])
            handed = inputs.product if HANDED in then[stage].values() else None
            needs = follow_up.inspect(inspector, checked, handed)
        except InputError as error:
            raise InputError(f"In then.{stage}: {error}") from None
        code = code | needs.code
        parts += [stage, _lasting(checked), needs.fingerprint]
        gpus, final_metric = max(gpus, needs.gpus), f"{stage}.{follow_up.metric(checked)}"
    return Cell(
        name,
        {column: (resolved | variant).get(column) for column in columns},
        given | {kind.length: resolved[kind.length]},  # Its default may depend on the device.
        then,
        resolved[kind.length],
        digest(*parts)[:16],
        inputs,
        code,
        float(gpus),
        kind.metric(settings),
        final_metric,
    )


def _checked(kind: Kind, values: Values, seed: int) -> Settings:
    for name in values.keys() & _SWEEP_OWN.keys():
        raise InputError(f"A sweep's runs take no `{name}`. {_SWEEP_OWN[name]}")
    settings = kind.settings_class.create(**values, seed=seed)
    resolved = settings.model_dump()
    refuse_numbered_gpu(resolved["device"], resolved.get("training", {}).get("device"))
    return settings


def _lasting(settings: Settings, *may_grow: str) -> Values:
    free = {"seed", *may_grow, *settings.may_change}
    return settings.model_dump(mode="json", exclude=free, exclude_defaults=True)


def _referenced(value: Any, resolved: Values) -> Any:
    """`$target` stands for the cell's own `target`."""
    if not isinstance(value, str) or not value.startswith("$") or value == HANDED:
        return value
    if value[1:] not in resolved:
        raise unknown("setting", value, (f"${name}" for name in resolved))
    return resolved[value[1:]]
