"""Tables in Excel and Parquet files, as the rows of text that a CSV file would give."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..containers import import_reader, open_zip, reporting_damage, require_unpacked_size
from ..errors import Error
from .columns import TYPED_BY_HAND, Row, split_header
from .reading import FEWER_ROWS, ReadOptions, SampleFile, require_cells

_SAVE_AGAIN = "save the table again, and check that the whole file was copied"


def as_row(line: int, values: Iterable[object]) -> Row:
    """Return values as cells of text. A float's text holds all its digits."""
    cells = ("" if value is None else str(value) for value in values)
    return Row(
        line, [(c if c.isascii() else c.translate(TYPED_BY_HAND)).strip() for c in cells], "\t"
    )


def read_workbook(
    file: SampleFile, width: int, reading: ReadOptions
) -> tuple[list[str], list[Row]]:
    """Return the header and the rows of a workbook's only sheet, or of the one that is named."""
    path, kind = file.path, "an Excel workbook"
    openpyxl = import_reader("openpyxl", path, kind)
    with reporting_damage(path, kind, _SAVE_AGAIN), warnings.catch_warnings(action="ignore"):
        open_zip(path, FEWER_ROWS).close()
        with path.open("rb") as stream:
            # A formula counts as the value that the spreadsheet last computed for it.
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # which some programs state wrongly
            rows = _sheet_rows(path, _choose_sheet(file, book.worksheets))
    return split_header(path, rows, width, reading)


def _choose_sheet(file: SampleFile, sheets: list[Any]) -> Any:
    """Return the sheet that is named, or else the only one that holds anything."""
    filled = {s.title: s for s in sheets if any(any(v is not None for v in r) for r in s.values)}
    if not filled:
        raise Error(f"{file.path} is empty")
    if file.part in filled or (not file.part and len(filled) == 1):
        return filled[file.part or next(iter(filled))]
    raise Error(
        f"{file.path} has the sheets {list(filled)}",
        help=f"name one, as in {file.path}:{next(iter(filled))}",
    )


def _sheet_rows(path: Path, sheet: Any) -> list[Row]:
    """Return the rows of a sheet that are not blank, all of one length."""
    rows: list[Row] = []
    widest = 0
    for line, values in enumerate(sheet.values, 1):
        widest = max(widest, len(values))
        require_cells(path, max(line, (len(rows) + 1) * widest))
        if any((row := as_row(line, values)).cells):
            rows.append(row)
    for row in rows:
        row.cells.extend([""] * (widest - len(row.cells)))
    return rows


def read_parquet(file: SampleFile, width: int, reading: ReadOptions) -> tuple[list[str], list[Row]]:
    """Return a Parquet file's titles and rows. pandas' index is read only if it is named."""
    path, kind = file.path, "a Parquet file"
    parquet = import_reader("pyarrow.parquet", path, kind)
    if reading.header is False:
        raise Error(f"{path} always has titles", "leave out --no-header")
    with reporting_damage(path, kind, _SAVE_AGAIN), path.open("rb") as stream:
        notes = parquet.read_metadata(stream)
        groups = [notes.row_group(index) for index in range(notes.num_row_groups)]
        chunks = [group.column(index) for group in groups for index in range(notes.num_columns)]
        require_cells(path, max(notes.num_rows, sum(chunk.num_values for chunk in chunks)))
        require_unpacked_size(path, sum(c.total_uncompressed_size for c in chunks), FEWER_ROWS)
        schema = notes.schema.to_arrow_schema()
        named = {name.casefold() for name in (*(reading.columns or ()), *reading.label_columns)}
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        titles = [name for name in schema.names if name not in index or name.casefold() in named]
        # Repeated text stays a dictionary, so that it takes no more room than in the file.
        flat = [field.name for field in schema if not field.type.num_fields]
        table = parquet.ParquetFile(stream, read_dictionary=flat).read(flat, use_threads=False)
        columns = [
            _column_values(table[title]) if title in flat else ["a list"] * notes.num_rows
            for title in titles
        ]
        rows = [as_row(line, values) for line, values in enumerate(zip(*columns, strict=True), 1)]
    if not rows:
        raise Error(f"{path} holds no rows")
    return titles, rows


def _column_values(column: Any) -> list[object]:
    """Return the values of an Arrow column, with each distinct text made only once."""
    values: list[object] = []
    for chunk in column.chunks:
        if hasattr(chunk, "dictionary"):
            words = as_row(0, chunk.dictionary.to_pylist()).cells
            values += [None if i is None else words[i] for i in chunk.indices.to_pylist()]
        else:
            values += chunk.to_pylist()
    return values
