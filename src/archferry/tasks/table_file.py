"""CSV and Parquet files, as people save them, to a DataFrame whose index is the line number."""

import csv
import io
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from archferry.core.errors import InputError
from archferry.tasks.summary_rows import without_summaries

MAX_ROWS = 5_000_000
MAX_CSV_BYTES = 500 * 2**20
MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_LINES_TO_SNIFF = 60
# Only these: Unicode's own normalisation would also read 10² as 102.
AS_ASCII = str.maketrans("\N{MINUS SIGN}", "-") | {0xFEE0 + code: code for code in range(33, 127)}
"""The minus sign, and the full-width forms that East Asian keyboards type."""


def read_table(path: Path) -> pd.DataFrame:
    if path.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(path)
    if path.stat().st_size > MAX_CSV_BYTES:
        raise InputError(f"{path} is over {MAX_CSV_BYTES >> 20} MB. Save it as Parquet.")
    try:
        return _read_csv(path.read_text(encoding="utf-8-sig"), path)
    except (UnicodeDecodeError, csv.Error):
        raise InputError(
            f"{path} cannot be read as UTF-8 CSV. Save it as 'CSV UTF-8' or as Parquet."
        ) from None


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        file = pq.ParquetFile(path)
        _require_size(file.metadata.num_rows, path)
        frame = file.read().to_pandas()
    except pa.ArrowException as error:
        raise InputError(f"{path} is not valid Parquet ({error}). Write it again.") from None
    return numbered(frame)


def numbered(frame: pd.DataFrame) -> pd.DataFrame:
    """Named index levels become columns, and rows count from 1."""
    frame = frame.reset_index(drop=not any(frame.index.names))
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))


def _require_size(rows: int, path: Path) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{path} has over {MAX_ROWS:,} rows. Keep one row for each design.")


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=False)
    for record in reader:
        cells = list(map(str.strip, record))
        if any(cells) and not cells[0].startswith("# "):
            yield reader.line_num, cells


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _read_csv(text: str, path: Path) -> pd.DataFrame:
    _require_size(text.count("\n"), path)
    # A comma comes last, since files with another delimiter often hold decimal commas.
    for delimiter in "\t;,":
        top = [cells for _, cells in itertools.islice(_records(text, delimiter), _LINES_TO_SNIFF)]
        usual = statistics.median_high([_filled(cells) for cells in top] or [0])
        if usual > 1:
            break
    else:
        raise InputError(f"{path} holds no table. It needs a header, designs and their rewards.")

    # Lines above the header fill fewer cells. Only an index column has no name.
    def is_title(record: tuple[int, list[str]]) -> bool:
        return _filled(record[1]) < max(2, usual - (not record[1][0]))

    records = itertools.dropwhile(is_title, _records(text, delimiter))
    _, header = next(records)
    rows = {}
    for line, cells in records:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} values under {len(header)} column names. "
                f"Quote values that hold {delimiter!r}, or name every column."
            )
        cells = (cells + [""] * len(header))[: len(header)]
        if cells != header:
            rows[line] = cells
    frame = pd.DataFrame(list(rows.values()), pd.Index(rows, name="line"), header, dtype=str)
    frame.attrs["decimal_comma"] = delimiter == ";"
    return without_summaries(frame.loc[:, frame.columns != ""], path.name)


def as_numbers(column: pd.Series) -> pd.Series:
    """Floats, with NaN for missing values. Anything else is an error that names its line."""
    if pd.api.types.is_numeric_dtype(column):
        return column.astype("float64")
    text = column.astype(str).fillna("").str.translate(AS_ASCII).str.rstrip("% \xa0")
    commas = text[text.str.contains(",")]
    may_be_thousands = commas.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all() and len(commas)
    if may_be_thousands and not column.attrs.get("decimal_comma"):
        raise InputError(
            f"{_place(commas)} could hold a decimal comma or a thousands separator. "
            "Write the column's numbers with a decimal point and no separators."
        )
    missing = text.str.casefold().isin(MISSING)
    text = text.str.replace(",", ".").mask(missing, "nan")
    unreadable = pd.to_numeric(text, errors="coerce").isna() & ~missing
    if unreadable.any():
        raise InputError(f"{_place(column[unreadable])} is not a number. Correct it or clear it.")
    # Unlike to_numeric, this conversion rounds correctly, so CSV and Parquet agree to the last bit.
    return text.astype("float64")


def _place(cells: pd.Series) -> str:
    return f"{cells.iloc[0]!r} ({cells.index.name} {cells.index[0]}, column {cells.name!r})"
