"""TASK, as users name it, to a Task."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from archferry.core.agent import History
from archferry.core.errors import InputError, unknown
from archferry.core.run_folder import RunFolder
from archferry.core.space import Design, Space, as_designs
from archferry.core.task import Task
from archferry.core.user_code import load_user_code, names_user_code
from archferry.data.kinds import kinds_of
from archferry.data.layouts import LAYOUTS
from archferry.data.load import BUILT_IN
from archferry.spaces.choices import ChoiceSpace
from archferry.spaces.registry import load_space
from archferry.spaces.restricted import unrestricted
from archferry.spaces.transfer import carry_history, difference
from archferry.tasks.builtin import BUILTIN_TABLES, builtin_table
from archferry.tasks.function import FunctionTask
from archferry.tasks.table import TableTask

SpaceSpec = str | Mapping[str, Sequence[Any]] | Space


def load_task(
    task: Any,
    *,
    space: SpaceSpec | None = None,
    reward: str | None = None,
    minimize: bool | None = None,
    decisions: Sequence[str] | None = None,
    training: Mapping[str, Any] | None = None,
    max_images: int | None = None,
) -> Task:
    """Load a built-in table, `FILE`, `FILE:task`, a DataFrame, images or `module:function`.

    `reward` and `decisions` name a table's columns. `training` holds the settings of `train` for
    each candidate on images, and `max_images` caps their number.
    """
    if images := names_images(task):
        if reward or decisions or minimize:
            raise InputError(
                "On images the reward is accuracy, mAP or mIoU. Leave out --reward and --minimize."
            )
        from archferry.tasks.images import image_task

        return image_task(*images, resolve_space(space or "nb201"), training or {}, max_images)
    # A device is only a place to run, so it may be named for any task.
    if max_images or set(training or ()) - {"device"}:
        raise InputError(
            "This task trains no network. Leave out --epochs and the other training settings."
        )
    if isinstance(task, Task):
        if space or reward or decisions or minimize not in (None, task.minimize):
            raise InputError(
                f"{task.name} is a Task, with its own space, reward and direction. "
                "Give those settings where it is made."
            )
        return task
    resolved = None if space is None else resolve_space(space)
    columns: dict[str, Any] = {"reward": reward, "minimize": minimize, "decisions": decisions}
    if hasattr(task, "columns"):
        from archferry.tasks.table_columns import table_task
        from archferry.tasks.table_file import numbered

        return table_task(numbered(task), "table", space=resolved, **columns)
    if not isinstance(task, str | Path):
        raise InputError(f"{task!r} is not a task. Wrap a function as FunctionTask(space, score).")
    text = str(task)
    if text in BUILTIN_TABLES:
        if decisions or (resolved and not text.startswith(f"{resolved.name}/")):
            raise InputError(f"{text} has its own space. Leave out --space and decisions.")
        if reward:
            from archferry.tasks.table_columns import direction

            minimize = direction(reward, minimize)
        return builtin_table(text, reward, bool(minimize))
    if found := _table_file(text):
        from archferry.tasks.table_columns import table_task
        from archferry.tasks.table_file import read_table

        path, pick = found
        name = f"{path.name}:{pick}" if pick else path.name
        frame = read_table(path)
        if path.name == "trials.parquet" and RunFolder.holds_run(path.parent):
            frame.attrs["minimize"] = RunFolder(path.parent).info.get("minimize")
        return table_task(frame, name, pick=pick, space=resolved, **columns)
    if names_user_code(text) and not text.rpartition(":")[0].endswith((".csv", ".parquet")):
        return _user_task(text, resolved, columns)
    if Path(text).suffix:
        raise InputError(f"There is no file {text.partition(':')[0]}. Check the path.")
    beside = [str(path) for path in Path(text).parent.glob("[!.]*/")]
    if nearest := difflib.get_close_matches(text, beside, n=1, cutoff=0.8):
        raise InputError(f"There is no folder {text}. Did you mean {nearest[0]}?")
    error = unknown("task", text, BUILTIN_TABLES)
    raise InputError(
        f"{error}\nOr give a folder of images, a CSV or Parquet file, or module:function."
    )


def load_column(table: Any, column: str, space: Space) -> dict[Design, float]:
    """Another column of a table, such as a cost or a test score, for the designs of `space`."""
    options: dict[str, Any] = {"space": unrestricted(space)}
    if space.name == "choices":
        options = {"decisions": [decision.name for decision in space.decisions]}
    loaded = load_task(table, reward=column, minimize=False, **options)
    if not isinstance(loaded, TableTask) or difference(loaded.space.describe(), space.describe()):
        raise InputError(f"{loaded.name} is not a table of this space. Give one that is.")
    rows = History(loaded.name, loaded.designs, loaded.rewards)
    rows = carry_history(rows, loaded.space.describe(), space)
    return dict(zip(as_designs(rows.designs), rows.rewards.tolist(), strict=True))


def names_images(task: Any) -> tuple[str, int | None] | None:
    """If TASK is images: their name, and the number in `IMAGES#3`, which picks a class subset."""
    if not isinstance(task, str | Path) or str(task) in BUILTIN_TABLES:
        return None
    name, subset = str(task), None
    if not os.path.lexists(name) and (match := re.fullmatch(r"(.+)#(\d{1,9})", name)):
        name, subset = match[1], int(match[2])
    prefix, _, rest = name.partition(":")
    is_layout = prefix == "mnist-m" or (prefix in LAYOUTS and os.path.lexists(rest))
    is_path = name.lower().endswith(".npz") or (name and os.path.isdir(os.path.expanduser(name)))  # noqa: PTH111, PTH112
    is_annotations = name.lower().endswith(".json") and kinds_of(name) == ["detection"]
    if not (name in BUILT_IN or is_layout or is_path or is_annotations):
        return None
    if RunFolder.holds_run(name):
        raise InputError(
            f"{name} is a run, not a task. To learn from it: archferry meta-train {name}"
        )
    return name, subset


def resolve_space(space: SpaceSpec) -> Space:
    """A built-in name, `module:name`, or a dict of each decision's options."""
    if isinstance(space, str):
        if not names_user_code(space):
            return load_space(space)
        space = load_user_code(space)
    return space if isinstance(space, Space) else ChoiceSpace(space)


def _table_file(text: str) -> tuple[Path, str | None] | None:
    """Both a path and a task's name may hold colons, so the longest existing path wins."""
    cuts = [position for position, letter in enumerate(text) if letter == ":"]
    for cut in [len(text), *reversed(cuts)]:
        if Path(text[:cut]).is_file() and not text[:cut].endswith(".py"):
            return Path(text[:cut]), text[cut + 1 :] or None
    return None


def _user_task(text: str, space: Space | None, columns: dict[str, Any]) -> Task:
    loaded = load_user_code(text)
    if isinstance(loaded, Task):
        return load_task(loaded, space=space, **columns)
    if columns["reward"] or columns["decisions"]:
        raise InputError(f"{text} is a function and has no columns. Leave out --reward.")
    return FunctionTask(space or load_space("nb201"), loaded, text, bool(columns["minimize"]))
