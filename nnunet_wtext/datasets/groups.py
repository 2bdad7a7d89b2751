"""Read and write the groups table, a CSV file that gives the patient of each case."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.formats import READABLE_ENDINGS
from nnunet_wtext.utils import files

GROUPS_FILE = "groups.csv"
_DELIMITERS = ",;\t|"
_COLUMN_SUFFIX = "(id|name|no|nr|number|code)?"
_CASE_COLUMN_PATTERN = re.compile(f"(case|scan|image|file){_COLUMN_SUFFIX}")
_PATIENT_COLUMN_PATTERN = re.compile(
    f"(patient|subject|participant|person|individual|animal|pat|subj|sub|pt){_COLUMN_SUFFIX}|pid|ptid|mrn"
)
_VERIFIED_COLUMN_PATTERN = re.compile("verified")
_TRUE_CELLS = ("yes", "y", "true", "1", "x")


class GroupsRow(NamedTuple):
    """A row of a groups table."""

    case: str
    patient: str
    is_verified: bool = False
    """The user has checked the row, so a name, directory or header does not join its case to other verified ones."""


def normalize_name(name: str) -> str:
    """Remove what spreadsheets and file systems change: case, spaces, Unicode form, file ending, leading zeros."""
    key = " ".join(unicodedata.normalize("NFC", name).casefold().split())
    for file_ending in READABLE_ENDINGS:
        if key.endswith(file_ending):
            key = key.removesuffix(file_ending)
            break
    if key.isdigit():
        return key.lstrip("0") or "0"
    return key


def read_groups(paths: Sequence[Path]) -> list[GroupsRow]:
    """Return one row per case from the tables at `paths`. Raise a `DataError` if a row is incomplete or conflicts."""
    rows: dict[str, GroupsRow] = {}
    for path in paths:
        for line, row in _read_table(path):
            if not row.case or not row.patient:
                raise DataError(ValidationIssue(path, f"line {line} lacks its case or patient", "fill in both"))
            first_row = rows.get(normalize_name(row.case), row)
            if normalize_name(first_row.patient) != normalize_name(row.patient):
                problem = (
                    f"line {line} gives '{row.case}' the patient '{row.patient}', "
                    f"but it already has '{first_row.patient}'"
                )
                raise DataError(ValidationIssue(path, problem, "keep one row per case"))
            rows[normalize_name(row.case)] = row if row.is_verified else first_row
    return list(rows.values())


def match_rows(rows: Sequence[GroupsRow], cases: Iterable[str]) -> dict[str, GroupsRow]:
    """Return the row of each of `cases` that has one. A row may give its name, file, path or first channel."""
    rows_by_spelling: dict[str, list[GroupsRow]] = defaultdict(list)
    for row in rows:
        parts = re.split(r"[/\\]", normalize_name(row.case))
        for start in range(len(parts)):
            name = "_".join(parts[start:])
            for spelling in (name, name.removesuffix("_0000")):
                rows_by_spelling[normalize_name(spelling)].append(row)
    for row in rows:  # an exact name takes precedence
        rows_by_spelling[normalize_name(row.case)] = [row]
    rows_by_case = {}
    for case in cases:
        candidates = rows_by_spelling[normalize_name(case)]
        if len({normalize_name(row.patient) for row in candidates}) == 1:
            rows_by_case[case] = candidates[0]
    return rows_by_case


def _read_table(path: Path) -> list[tuple[int, GroupsRow]]:
    """Return each row below the header, with its line number.

    The header is the first row with a case column and a patient column, under the first delimiter that gives one.
    """
    text = files.read_text(path)
    widest_row = [""]
    for delimiter in _DELIMITERS:
        rows = list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))
        for index, row in enumerate(rows):
            if _find_columns(row, _CASE_COLUMN_PATTERN) and _find_columns(row, _PATIENT_COLUMN_PATTERN):
                return _parse_rows(path, rows, header_index=index)
            widest_row = max(widest_row, [cell.strip() for cell in row if cell.strip()], key=len)
    problem = f"has no columns 'case' and 'patient'; it has {', '.join(map(repr, widest_row))}"
    fix = "name the column of the scans `case`, and that of the patient IDs `patient`"
    raise DataError(ValidationIssue(path, problem, fix))


def _parse_rows(path: Path, rows: list[list[str]], header_index: int) -> list[tuple[int, GroupsRow]]:
    header = rows[header_index]
    case_column = _select_column(path, header, _CASE_COLUMN_PATTERN, "case")
    patient_column = _select_column(path, header, _PATIENT_COLUMN_PATTERN, "patient")
    verified_columns = _find_columns(header, _VERIFIED_COLUMN_PATTERN)
    entries = []
    for index in range(header_index + 1, len(rows)):
        case = _get_cell(rows[index], case_column)
        patient_id = _get_cell(rows[index], patient_column)
        is_verified = any(_get_cell(rows[index], column).casefold() in _TRUE_CELLS for column in verified_columns)
        if rows[index] != header and (case or patient_id):
            entries.append((index + 1, GroupsRow(case, patient_id, is_verified)))
    return entries


def _normalize_column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _find_columns(header: list[str], pattern: re.Pattern[str]) -> list[int]:
    return [column for column, cell in enumerate(header) if pattern.fullmatch(_normalize_column_name(cell))]


def _select_column(path: Path, header: list[str], pattern: re.Pattern[str], name: str) -> int:
    """Return the only column that matches `pattern`. Among several, prefer `name`, and then `name` + "id"."""
    candidates = _find_columns(header, pattern)
    if len(candidates) == 1:
        return candidates[0]
    for preferred_name in (name, f"{name}id"):
        matches = [column for column in candidates if _normalize_column_name(header[column]) == preferred_name]
        if len(matches) == 1:
            return matches[0]
    column_names = ", ".join(repr(header[column]) for column in candidates)
    problem = f"has several columns that could name the {name}: {column_names}"
    raise DataError(ValidationIssue(path, problem, f"name the right one `{name}`"))


def _get_cell(row: list[str], column: int) -> str:
    if column >= len(row):
        return ""
    return row[column].strip().removeprefix("'")  # undoes escape_csv_cell


def write_groups(path: Path, rows: Iterable[tuple[str, str] | GroupsRow], *, is_verified: bool = False) -> None:
    """Write a groups table from rows or (case, patient ID) pairs. `is_verified` marks all of them as verified."""
    table_rows = [GroupsRow(*row) for row in rows]
    column_count = 3 if is_verified or any(row.is_verified for row in table_rows) else 2
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(("case", "patient", "verified")[:column_count])
    for row in table_rows:
        cells = (row.case, row.patient, "yes" if is_verified or row.is_verified else "")
        writer.writerow([files.escape_csv_cell(cell) for cell in cells[:column_count]])
    files.write_text(path, buffer.getvalue())
