"""The totals and averages that a spreadsheet puts under a table, which are no designs."""

import logging
import re

import pandas as pd

from archferry.core.errors import InputError

logger = logging.getLogger(__name__)

_TOTAL = re.compile(r"(grand |sub)?totals?")
_AVERAGE = re.compile(r"sum|average|avg|mean|median")
_EXTREME = re.compile(r"min(imum)?|max(imum)?|best|std|stdev|count")


def without_summaries(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """`frame` holds text. A word such as `mean` may be an option, so alone it is no sign."""
    while len(frame) > 2:
        above, last = frame.iloc[:-1], frame.iloc[-1]
        place = next((position for position, cell in enumerate(last) if cell), 0)
        label, column = last.iloc[place], above.iloc[:, place]
        word = "" if (column == label).any() else label.casefold().rstrip(".:")
        among_numbers = pd.notna(pd.to_numeric(column.iloc[0].replace(",", "."), errors="coerce"))
        if _TOTAL.fullmatch(word) or (_AVERAGE.fullmatch(word) and among_numbers):
            logger.info(f"{name}: left out line {last.name}, the {label} row.")
            frame = above
            continue
        blank = (last == "").to_numpy()
        has_own_gaps = blank.any() and not (above.loc[:, blank] == "").all(axis=1).any()
        is_named = _AVERAGE.fullmatch(word) or _EXTREME.fullmatch(word)
        if has_own_gaps and (is_named or place >= max(2, len(last) / 2)):
            raise InputError(
                f"{name}, line {last.name}: this looks like a summary of the rows above. "
                "Delete it or, if it is a design, move it up."
            )
        break
    return frame
