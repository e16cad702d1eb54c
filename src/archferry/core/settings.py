"""One validated settings object per job, filled from YAML, flags and `--set`."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic
import yaml

from archferry.core.errors import InputError, unknown


class Settings(pydantic.BaseModel):
    """Frozen settings that reject unknown keys. Build them with `create` for readable errors."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    may_grow: ClassVar[tuple[str, ...]] = ()
    """Settings that a resumed run may raise, such as a budget."""
    may_change: ClassVar[tuple[str, ...]] = ()
    """Settings that a resumed run may alter: where it runs, or where fingerprinted data lies."""

    @classmethod
    def create(cls, **values: Any) -> Self:
        try:
            return cls(**values)
        except pydantic.ValidationError as error:
            raise cls._explain(error.errors()[0]) from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> InputError:
        name = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            return unknown("setting", name, cls._names_beside(problem["loc"]))
        if problem["type"] == "missing":
            return InputError(f"Setting {name!r} is missing. Pass it, or add it to the config.")
        if problem["type"] == "value_error":
            return InputError(str(problem["ctx"]["error"]))
        reason = problem["msg"].replace("Input should", "it should")
        return InputError(f"Setting {name}={problem['input']!r} is not valid: {reason}.")

    @classmethod
    def _names_beside(cls, location: tuple[str, ...]) -> list[str]:
        field = cls.model_fields.get(location[0])
        group = field.annotation if field else None
        if isinstance(group, type) and issubclass(group, Settings):
            return [f"{location[0]}.{name}" for name in group._names_beside(location[1:])]
        return list(cls.model_fields)


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars. PyYAML's 1.1 reads `off` as false, `1e-3` as text and `010` as 8."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for position, (key, _) in enumerate(node.value):
            if key.value in keys[:position]:
                problem = f"{key.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d+",
    "float": r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


class _Dumper(yaml.SafeDumper):
    """Quotes text that either YAML version would read as something else."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?$"), None
)


def parse_yaml(content: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None


def dump_yaml(values: Mapping[str, Any]) -> str:
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no config file {path}. Check the path.")
    values = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `name: value` lines, one per setting.")
    return {str(name).replace("-", "_"): value for name, value in values.items()}


def assign(values: Mapping[str, Any], dotted_name: str, value: Any) -> dict[str, Any]:
    """A copy of `values` with one setting replaced. `a.b` reaches into the group `a`."""
    name, _, rest = dotted_name.replace("-", "_").partition(".")
    if rest:
        group = values.get(name)
        value = assign(group if isinstance(group, Mapping) else {}, rest, value)
    return {**values, name: value}


def gather(
    config: Path | None, flags: Mapping[str, Any], assignments: Iterable[str] | None
) -> dict[str, Any]:
    """Merge a config file, flags (None means not given) and `key=value` texts; later ones win."""
    values = read_yaml(config) if config else {}
    values |= {name: value for name, value in flags.items() if value is not None}
    for assignment in assignments or ():
        name, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment!r} has no value. Write --set {name}=VALUE.")
        values = assign(values, name.strip(), parse_yaml(text, f"--set {assignment}"))
    return values


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested groups as dotted names."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[name] = value
    return flat
