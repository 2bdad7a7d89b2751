"""Update summary.csv, which has one row for each mask of an output directory."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnunet_wtext.datasets.dataset_json import get_foreground_classes
from nnunet_wtext.errors import ValidationIssue
from nnunet_wtext.inference.summary import QualityReport, make_kept_file_warning
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.utils import files
from nnunet_wtext.utils.locks import acquire_lock

SUMMARY_FILE = "summary.csv"
_LOCK_FILE = ".summary.lock"
_LEADING_COLUMNS = ("case", "flags", "confidence")
_TRAILING_COLUMNS = ("series_uid", "mask")
_CLASS_COLUMN_SUFFIXES = (" ml", " components")
Row = dict[str, Any]
"""The escaped cells, by escaped column name."""


def write_summary(
    directory: Path, plan: Plan, reports: Mapping[str, QualityReport], mask_paths: Mapping[str, Path], overwrite: bool
) -> list[ValidationIssue]:
    """Add the rows of `reports` to summary.csv, with flagged cases first. The rows of other masks are always kept.

    Without `overwrite`, a file with columns that wtext does not write is left unchanged, and a warning is returned.
    """
    path = directory / SUMMARY_FILE
    lock_path = directory / _LOCK_FILE
    with files.report_write_errors(path):
        directory.mkdir(parents=True, exist_ok=True)
        with acquire_lock(lock_path, remove=True):  # the jobs of an array may share one directory
            old_columns, rows = _read_rows(path)
            if path.exists() and not overwrite and not _is_summary_header(old_columns):
                return [make_kept_file_warning(path)]
            if "case" not in old_columns:
                rows = []
            rows = _merge_rows(directory, rows, reports, mask_paths)
            _write_rows(path, _select_columns(plan, old_columns, rows), rows)
    return []


def _read_rows(path: Path) -> tuple[list[str], list[Row]]:
    text = path.read_bytes().decode("utf-8-sig", "surrogateescape") if path.exists() else ""
    reader = csv.DictReader(io.StringIO(text, newline=""), restval="")
    return list(reader.fieldnames or ()), list(reader)


def _is_summary_header(columns: list[str]) -> bool:
    other_columns = set(columns) - {*_LEADING_COLUMNS, *_TRAILING_COLUMNS}
    has_leading_columns = tuple(columns[: len(_LEADING_COLUMNS)]) == _LEADING_COLUMNS
    return has_leading_columns and all(column.endswith(_CLASS_COLUMN_SUFFIXES) for column in other_columns)


def _merge_rows(
    directory: Path, old_rows: list[Row], reports: Mapping[str, QualityReport], mask_paths: Mapping[str, Path]
) -> list[Row]:
    """Replace the row of each mask in `reports`. A failed case leaves the row of a mask that it did not replace."""
    # Rows from releases up to 0.3 name no mask.
    rows = {row.get("mask") or row["case"]: row for row in old_rows}
    for name, report in reports.items():
        cells = {
            "case": name,
            "flags": "; ".join(report.flags),
            "mask": mask_paths[name].relative_to(directory).as_posix(),
            **{column: _format_measurement(column, value) for column, value in report.measurements.items()},
        }
        row = {files.escape_csv_cell(column): files.escape_csv_cell(cell) for column, cell in cells.items()}
        old_key = row["mask"] if row["mask"] in rows else row["case"]
        has_failed = "confidence" not in report.measurements
        if has_failed and old_key in rows and mask_paths[name].exists():
            continue
        rows.pop(old_key, None)
        rows[row["mask"]] = row
    return sorted(rows.values(), key=lambda row: (not row.get("flags"), row["case"]))


def _format_measurement(column: str, value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return f"{value:.3f}" if column == "confidence" else f"{value:.5g}"


def _select_columns(plan: Plan, old_columns: list[str], rows: list[Row]) -> list[str]:
    """Return the columns for the classes of `plan`, and those of `old_columns` in which any of `rows` has a value."""
    class_columns = [
        files.escape_csv_cell(name + suffix)
        for name in get_foreground_classes(plan.description)
        for suffix in _CLASS_COLUMN_SUFFIXES
    ]
    kept_columns = [
        column for column in old_columns if column not in _TRAILING_COLUMNS and any(row.get(column) for row in rows)
    ]
    return list(dict.fromkeys([*_LEADING_COLUMNS, *class_columns, *kept_columns, *_TRAILING_COLUMNS]))


def _write_rows(path: Path, columns: list[str], rows: list[Row]) -> None:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    files.write_bytes(path, buffer.getvalue().encode("utf-8", "surrogateescape"))
