"""Run many cases through a model, with reading, inference and writing overlapped in threads."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nnunet_wtext.datasets.cases import Case, CaseSearchResult, find_case, find_cases
from nnunet_wtext.errors import DataError, ValidationIssue, WriteError
from nnunet_wtext.io.formats import COMMON_FORMAT_NAMES
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.utils.runtime import configure_malloc, get_thread_count, map_in_threads, track_progress


def find_input_cases(source: Path, plan: Plan, exclude: Path | None = None) -> CaseSearchResult:
    """Find the case of the file `source`, or all cases under the directory `source` that are not under `exclude`."""
    if source.is_file():
        return CaseSearchResult([find_case(source, plan.num_channels)], [])
    result = find_cases(source, plan.num_channels, plan.file_ending, user_layout=True, exclude=exclude)
    if not result.cases:
        problem = "holds no scans" if source.exists() else "does not exist"
        fix = f"pass a {COMMON_FORMAT_NAMES} file, or a directory of them"
        raise DataError(*result.warnings, ValidationIssue(source, problem, fix))
    return result


def process_cases[T](
    cases: Sequence[Case],
    read: Callable[[Case], Any],
    infer: Callable[[Case, Any], Any],
    finish: Callable[[Case, Any], T],
    progress_label: str,
) -> tuple[dict[str, T], list[ValidationIssue]]:
    """Pass each case through `read`, `infer` and `finish`. Only a few cases are in memory at once.

    Returns:
        The result of `finish` by case name, and the errors of the cases that failed.
    """
    torch.set_num_threads(get_thread_count())
    configure_malloc()
    inputs = map_in_threads(partial(_run_stage, lambda case, _: read(case)), ((case, None) for case in cases))
    predictions = map(partial(_run_stage, infer), inputs)
    outputs = map_in_threads(partial(_run_stage, finish), predictions, num_workers=1)
    results: dict[str, T] = {}
    failures: list[ValidationIssue] = []
    for case, output in track_progress(outputs, progress_label, len(cases)):
        if isinstance(output, DataError):
            failures += output.findings
        else:
            results[case.name] = output
    return results, failures


def _run_stage(stage: Callable[[Case, Any], Any], item: tuple[Case, Any]) -> tuple[Case, Any]:
    """Apply `stage` to a (case, value) pair. An exception becomes a `DataError` value, which later stages pass on."""
    case, value = item
    if isinstance(value, DataError):
        return item
    try:
        return case, stage(case, value)
    except DataError as error:
        return case, DataError(*error.findings)  # drops the traceback, which references the voxels
    except WriteError as error:
        return case, DataError(error.issue)
    except Exception as error:
        fix = "check the scan, the free memory and the output directory"
        return case, DataError(ValidationIssue(case.images[0], f"failed ({error!r})", fix))
