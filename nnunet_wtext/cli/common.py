"""Arguments, parsers and output that several commands share."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from nnunet_wtext.errors import ValidationIssue, WtextError

DatasetArgument = Annotated[str, typer.Argument(help="An nnU-Net dataset's ID or name.")]
ModelOption = Annotated[Path, typer.Option("--model", "-m", help="A results directory with plans.json, or an export.")]
FoldsOption = Annotated[
    list[str] | None, typer.Option("--fold", "-f", help="Repeat for more. Default: all that are finished.")
]
CheckpointOption = Annotated[
    str, typer.Option(help="The checkpoint to load from each fold, with or without its extension.")
]
DeviceOption = Annotated[str | None, typer.Option(help="cuda, cpu or mps. Default: CUDA if available.")]
PlansOption = Annotated[str, typer.Option("--plans", "-p", help="The plans' name.")]
PresetsOption = Annotated[
    list[str] | None, typer.Option("--preset", help="cpu-small, cpu-long, nnunet or paper. Repeat to combine.")
]
GroupsOption = Annotated[Path | None, typer.Option(help="A CSV of case,patient. Default: the task's groups.csv.")]
UnlabeledOption = Annotated[Path | None, typer.Option(help="A directory of scans without masks.")]
SplitOption = Annotated[
    Path | None,
    typer.Option(help="la-paper, acdc-paper, brats-paper, or a JSON with ordered `train`, `val` and `test` lists."),
]
SpacingOption = Annotated[str, typer.Option(help="Of HDF5 files, in mm, by array axis: 0.625 or 10,1.5,1.5.")]
ToleranceOption = Annotated[float, typer.Option(min=0, help="The NSD tolerance, in mm.")]


def parse_value(text: str) -> Any:
    """Parse `text` as JSON, else as a list such as 0,1 or 128x112, else as a string."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        is_shape = re.fullmatch(r"[\d.]+(x[\d.]+)+", text)
        items = text.split("x") if is_shape else text.strip("[]").split(",")
        if len(items) == 1:
            return items[0]
        return [parse_value(item.strip()) for item in items]


def parse_spacing(text: str) -> list[float]:
    """Parse a spacing such as 0.625, 10,1.5,1.5 or 10x1.5x1.5. An empty `text` gives an empty list."""
    try:
        return [float(item) for item in re.split("[,x]", text)] if text else []
    except ValueError:
        raise WtextError(f"--spacing must be one number, or one for each axis, got '{text}'.") from None


def parse_settings(pairs: Iterable[str] | None) -> dict[str, Any]:
    """Parse key=value arguments into a dictionary."""
    settings = {}
    for pair in pairs or ():
        key, separator, value = pair.partition("=")
        if not separator:
            raise WtextError(f"'{pair}' has no value. Write it as {pair}=VALUE.")
        settings[key] = parse_value(value)
    return settings


def print_issues(issues: Iterable[ValidationIssue]) -> None:
    """Print `issues` to stderr, and exit with status 1 if one is fatal."""
    issues = list(issues)
    for issue in issues:
        typer.echo(issue, err=True)
    if any(issue.fatal for issue in issues):
        raise typer.Exit(1)
