"""Errors that the user can fix. Their messages name the cause and the remedy."""

import logging
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import TracebackType

logger = logging.getLogger(__name__)


class WtextError(RuntimeError):
    """Base class of the package's errors. The commands print it without a traceback."""


class WriteError(WtextError):
    """A file could not be written completely. Its arguments are the path and the reason."""

    def __str__(self) -> str:
        path, reason = self.args
        return f"Cannot write {path}: {reason}. Check the free space, quota and permissions."

    @property
    def issue(self) -> "ValidationIssue":
        """The same error, for a command that reports it and continues."""
        path, reason = self.args
        return ValidationIssue(path, f"cannot be written ({reason})", "check the free space, quota and permissions")


@dataclass(frozen=True)
class ValidationIssue:
    """One problem with one file: an error if `fatal`, else a warning."""

    path: Path
    problem: str
    fix: str
    fatal: bool = True

    def __str__(self) -> str:
        severity = "error" if self.fatal else "warning"
        return f"{severity}: {self.path}: {self.problem}\n  fix: {self.fix}"


class DataError(WtextError):
    """Invalid input files. `findings` holds every issue that was found, so that one run reports them all."""

    def __init__(self, *findings: ValidationIssue) -> None:
        super().__init__(*findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def raise_if_fatal(issues: Iterable[ValidationIssue]) -> None:
    """Raise a `DataError` with all `issues`, warnings included, if any of them is fatal."""
    issues = list(issues)
    if any(issue.fatal for issue in issues):
        raise DataError(*issues)


def log_issues(issues: Iterable[ValidationIssue]) -> None:
    """Log each issue at level WARNING."""
    for issue in issues:
        logger.warning("%s", issue)


def find_duplicates(names: Iterable[str]) -> list[str]:
    """Return the names that occur more than once, in order of first occurrence."""
    return [name for name, count in Counter(names).items() if count > 1]


def format_name_list(names: Sequence[str], limit: int = 20) -> str:
    """Join the first `limit` names with commas, and append the number of omitted ones."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> WtextError:
    """Build the error for a mistyped `name`. It suggests the closest of `valid_names`, or lists them all."""
    valid_names = list(valid_names)
    matches = get_close_matches(name, valid_names, n=1)
    hint = f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(valid_names)}."
    return WtextError(f"Unknown {kind} '{name}'. {hint}")


def get_error_reason(error: BaseException) -> str:
    """Return the last line of a library's `error`, which has the cause, or the name of its type."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1]


def format_error(error: BaseException) -> str:
    """Format `error` for the terminal, with the prefix "error:" that a `DataError` already has."""
    return str(error) if isinstance(error, DataError) else f"error: {error}"


@cache
def install_excepthook() -> None:
    """Print an uncaught `WtextError` without a traceback, for nnU-Net's commands. Installs the hook only once."""
    previous_hook = sys.excepthook

    def handle_exception(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, WtextError):
            print(format_error(error), file=sys.stderr)
        else:
            previous_hook(error_type, error, traceback)

    sys.excepthook = handle_exception
