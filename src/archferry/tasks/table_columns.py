"""The user's table as a task: which columns are the design, and which is the reward."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from archferry.core.errors import InputError, unknown
from archferry.core.space import Space, option_key
from archferry.spaces.choices import ChoiceSpace, InferredSpace, column_key
from archferry.spaces.registry import SPACES, load_space
from archferry.tasks.table import TableTask
from archferry.tasks.table_file import AS_ASCII, MISSING, as_numbers

logger = logging.getLogger(__name__)


def _words(pattern: str) -> re.Pattern[str]:
    """Matches a word of a column's name, also in `ValLoss` and `losses`."""
    return re.compile(f"(?<![a-z])(val|valid|validation|test|train)?({pattern})(e?s)?(?![a-z])")


_HIGHER_IS_BETTER = _words("reward|acc|accuracy|score|perf|auc|f1|map|miou|top1")
_LOWER_IS_BETTER = _words("loss|error|err|mse|rmse|mae|nll|ppl|perplexity|latency")
_EITHER_WAY = _words("reward|score")
_NOT_FOR_SEARCH = re.compile("(?<![a-z])(test|train|std)")
_TEST = re.compile("(?<![a-z])test")
_COST = _words("params|flops|macs|time|seconds|duration|energy|memory")
_OTHER_COSTS = _words("distance|ms")
"""Lower is better as a result, but a column of this name may well be a decision."""
_USUAL_REWARDS = ("reward", "valid_acc", "val_acc", "valid_perf")
_BOOKKEEPING = re.compile(
    r"task|seed|n_seeds|run|trial|trial_id|id|index|status|searcher|error|notes?|comments?|remarks?|description|date|unnamed.*"
)
# Values such as 0012 and 1.2.3 are names.
_NUMBER = re.compile(r"[-+]?(?!0\d)(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_MOST_OPTIONS_INFERRED = 64


def table_task(
    frame: pd.DataFrame,
    name: str,
    *,
    pick: str | None = None,
    space: Space | None = None,
    decisions: Sequence[str] | None = None,
    reward: str | None = None,
    minimize: bool | None = None,
) -> TableTask:
    keys = pd.Index([column_key(column) for column in frame.columns])
    if keys.has_duplicates:
        raise InputError(
            f"{name} has two columns named {keys[keys.duplicated()][0]!r}. Rename one."
        )
    frame = _one_task(frame.set_axis(keys, axis=1), name, pick)
    if frame.empty:
        raise InputError(f"{name} has no rows. Add a row for each design, under the header.")
    is_chosen_here = not reward
    reward = _column(frame, reward) if reward else _reward_column(frame, name)
    is_a_merit = lower_is_better(reward) is False and not _EITHER_WAY.search(reward)
    if is_chosen_here and minimize and is_a_merit:
        raise InputError(
            f"--minimize would look for the lowest {reward!r} in {name}. Name the column to "
            f"minimise with --reward, one of: {', '.join(frame.columns[:30])}."
        )
    # A search's own trials are in their task's units, whichever way it went.
    are_trials = {"searcher", "trial", "status"} <= set(frame.columns)
    minimize = frame.attrs.get("minimize") if minimize is None else minimize
    minimize = direction(reward, minimize, must_be_given=are_trials)
    if is_chosen_here:
        logger.info(f"{name}: {'minimising' if minimize else 'maximising'} {reward}.")
    rewards = as_numbers(frame[reward])
    usable = np.isfinite(rewards)
    if not usable.any():
        raise InputError(
            f"Column {reward!r} of {name} holds no number. Name another with --reward."
        )
    if not usable.all():
        logger.info(f"{name}: left out {(~usable).sum()} rows that have no {reward}.")
    frame, rewards = frame[usable].drop(columns=reward), rewards[usable]

    in_columns = decisions and all(column_key(decision) in frame for decision in decisions)
    in_text = "arch" in frame and not in_columns
    if in_text and space is None:
        space = _space_of_text(frame["arch"])
    if in_text and space is not None:
        designs = _parse_column(frame["arch"], space)
    else:
        space, designs = _from_decision_columns(frame, name, space, decisions)
    distinct, which, repeats = np.unique(designs, axis=0, return_inverse=True, return_counts=True)
    if len(distinct) < len(designs):
        logger.info(f"{name}: averaged the rows of {(repeats > 1).sum()} repeated designs.")
    means = np.bincount(which, rewards) / repeats
    return TableTask(name, space, distinct, means, minimize=minimize)


def lower_is_better(column: str) -> bool | None:
    """What a column's name says, if anything."""
    key = column_key(column)
    if _LOWER_IS_BETTER.search(key):
        return not key.startswith("neg")
    if _HIGHER_IS_BETTER.search(key):
        return False
    return True if _COST.search(key) or _OTHER_COSTS.search(key) else None


def direction(reward: str, minimize: bool | None, must_be_given: bool = False) -> bool:
    if minimize is None and (must_be_given or lower_is_better(reward)):
        raise InputError(f"Is a lower {reward!r} better? Say so with --minimize, or --maximize.")
    return bool(minimize)


def _column(frame: pd.DataFrame, name: str) -> str:
    if column_key(name) not in frame:
        raise unknown("column", name, frame.columns)
    return column_key(name)


def _one_task(frame: pd.DataFrame, name: str, pick: str | None) -> pd.DataFrame:
    if "task" not in frame:
        if pick:
            raise InputError(f"{name} has no `task` column to pick from. Drop ':{pick}'.")
        return frame
    tasks = frame["task"].astype(str)
    names = sorted(tasks.dropna().unique())
    if pick is None and len(names) > 1:
        raise InputError(
            f"{name} holds {len(names)} tasks: {', '.join(names[:30])}. "
            f"Pick one, as in {name}:{names[0]}"
        )
    if pick is not None and pick not in names:
        raise unknown("task", pick, names)
    return frame if pick is None else frame[tasks == pick]


def _reward_column(frame: pd.DataFrame, name: str) -> str:
    """Never a test score, unless it is asked for."""
    likely = [c for c in _USUAL_REWARDS if c in frame][:1] or [
        c for c in frame if _HIGHER_IS_BETTER.search(c) and not _NOT_FOR_SEARCH.search(c)
    ]
    if not likely and "arch" in frame and len(frame.columns) == 2:
        likely = [c for c in frame if c != "arch" and not _NOT_FOR_SEARCH.search(c)]
    if len(likely) != 1:
        listed = ", ".join(frame.columns[:30])
        raise InputError(f"Which column of {name} is the reward? Give --reward one of: {listed}.")
    return likely[0]


def _space_of_text(texts: pd.Series) -> Space | None:
    """The space that reads any of the first designs, so that a typo is reported as one."""
    first = [str(text) for text in texts.head(20)]
    if first[0].startswith("{"):
        try:
            choices = pd.DataFrame([json.loads(text) for text in texts], dtype=object)
            return InferredSpace(dict(choices.items()))
        except (ValueError, TypeError):
            raise InputError(
                "The `arch` column holds broken JSON. Give one object a row."
            ) from None
    for space in map(load_space, SPACES):
        for text in first:
            try:
                space.parse(text)
            except InputError:
                continue
            return space
    return None


def _parse_column(texts: pd.Series, space: Space) -> np.ndarray:
    codes, distinct = pd.factorize(texts.astype(str).fillna(""))
    designs = []
    for code, text in enumerate(distinct):
        try:
            designs.append(space.canonical(space.parse(text)))
        except InputError as error:
            line = texts.index[codes == code][0]
            raise InputError(f"{texts.index.name.capitalize()} {line}: {error}") from None
    return np.array(designs)[codes]


def _from_decision_columns(
    frame: pd.DataFrame, name: str, space: Space | None, decisions: Sequence[str] | None
) -> tuple[Space, np.ndarray]:
    if space is None and decisions is None:
        matching = (s for s in map(load_space, SPACES) if all(d.name in frame for d in s.decisions))
        space = next(matching, None)
    if space is None:
        columns = [_column(frame, c) for c in decisions or _infer_decisions(frame, name)]
        # In one order, so that tables with their columns shuffled share an agent and a result.
        space = InferredSpace({column: _distinct(frame[column])[2] for column in sorted(columns)})
    indices = []
    for decision in space.decisions:
        as_text = {str(option): index for index, option in enumerate(decision.options)}
        as_value = {option_key(option): index for index, option in enumerate(decision.options)}
        codes, distinct, values = _distinct(frame[_column(frame, decision.name)])
        found = [
            as_value.get(option_key(value), as_text.get(text))
            for text, value in zip(distinct, values, strict=True)
        ]
        if None in found:
            raise unknown(f"{decision.name} option", distinct[found.index(None)], decision.options)
        indices.append(np.array(found)[codes])
    designs = np.column_stack(indices)
    if not isinstance(space, ChoiceSpace):
        texts = [space.format(tuple(design)) for design in designs.tolist()]
        designs = _parse_column(pd.Series(texts, frame.index), space)
    return space, designs


def _infer_decisions(frame: pd.DataFrame, name: str) -> list[str]:
    """Every column but bookkeeping and measurements. A measurement would leak the result."""
    counts = {c: frame[c].astype(str).nunique(dropna=False) for c in frame}
    columns = [c for c in frame if not _BOOKKEEPING.fullmatch(c) and not _is_measurement(frame[c])]
    columns = [c for c in columns if counts[c] <= _MOST_OPTIONS_INFERRED]
    repeating = [c for c in columns if counts[c] <= len(frame) / 2]
    if repeating and not frame[repeating].astype(str).duplicated().any():
        columns = repeating
    if not columns:
        raise InputError(
            f"{name} names no designs. Give it an `arch` column of NAS-Bench-201, graph or DARTS "
            "designs, or name its decision columns with --set decisions=[a,b]."
        )
    for column in frame.columns.difference(columns):
        if not _BOOKKEEPING.fullmatch(column) and _may_be_decision(frame, column, columns):
            raise InputError(
                f"Is {column!r} in {name} a decision or a measurement? Name the decisions, as in "
                f"--set decisions=[{','.join(columns)}]."
            )
    if others := [c for c in frame if c not in columns and not _BOOKKEEPING.fullmatch(c)]:
        logger.info(
            f"{name}: the decisions are {', '.join(columns)}, and not {', '.join(others)}. "
            "To change that, use --set decisions=[a,b]."
        )
    return columns


def _may_be_decision(frame: pd.DataFrame, column: str, decisions: list[str]) -> bool:
    """Such as `time_steps`: a few whole numbers, which tell otherwise equal rows apart."""
    text = frame[[*decisions, column]].astype(str)
    if text[column].nunique() > min(len(frame) / 4, _MOST_OPTIONS_INFERRED):
        return False
    separates = text.duplicated().sum() < text[decisions].duplicated().sum()
    return separates and all(isinstance(value, int) for value in _distinct(frame[column])[2])


def _is_measurement(cells: pd.Series) -> bool:
    """A column `loss` of names is a decision, and one of numbers is not, even as `1.5 ms`."""
    patterns = (_HIGHER_IS_BETTER, _LOWER_IS_BETTER, _COST, _TEST)
    if not any(pattern.search(cells.name) for pattern in patterns):
        return False
    top = cells.head(100)
    numbers = {text for text in top.dropna().astype(str) if _NUMBER.match(text)}
    return len(numbers) > len(top) / 2 or not any(isinstance(value, str) for value in _typed(top))


def _distinct(cells: pd.Series) -> tuple[np.ndarray, pd.Index, pd.Series]:
    """Each cell's number among the distinct ones, and those as text and as values."""
    codes, texts = pd.factorize(cells.astype(str), use_na_sentinel=False)
    return codes, texts, _typed(cells.iloc[np.unique(codes, return_index=True)[1]])


def _typed(cells: pd.Series) -> pd.Series:
    """Python values. Text becomes numbers or booleans only if the whole column does."""
    values: list[Any] = [v.tolist() if hasattr(v, "tolist") else v for v in cells.tolist()]
    values = [None if v is pd.NA or v != v or v == "" else v for v in values]
    texts = {value for value in values if isinstance(value, str)}
    words = {text for text in texts if not _NUMBER.fullmatch(text.translate(AS_ASCII))}
    # Two ways to write no number, such as `none` and `n/a`, may be two options.
    one_gap = len(words) + (None in values) == 1 and {w.casefold() for w in words} <= set(MISSING)
    if texts and {text.casefold() for text in texts} <= {"true", "false"}:
        values = [v and v.casefold() == "true" for v in values]
    elif texts - words and (one_gap or not words):
        values = [None if v != v else v for v in as_numbers(cells).tolist()]
    values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    return pd.Series(values, cells.index, dtype=object, name=cells.name)
