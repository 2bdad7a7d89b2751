"""The `wtext` command."""

import os
import sys
from functools import partial
from typing import Annotated

import typer

from nnunet_wtext import __version__
from nnunet_wtext.cli import data, experiments, models
from nnunet_wtext.errors import WtextError, format_error
from nnunet_wtext.utils.logs import redirect_logs

app = typer.Typer(
    help="Semi-supervised and patch-free segmentation for nnU-Net v2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(experiments.run_demo)
app.command("import")(data.import_dataset)
app.command("check")(data.report_dataset_issues)
app.command("configure")(data.add_configuration)
app.command("prepare")(data.prepare_training)
app.command("predict")(models.predict_masks)
app.command("evaluate")(experiments.evaluate_predictions)
app.command("compare")(experiments.compare_methods)
app.command("benchmark")(experiments.benchmark_methods)
app.command("rank")(models.rank_scans)
app.command("add")(data.add_labeled_cases)
app.command("distill")(models.distill_model)
app.command("export")(models.export_model)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"nnunet_wtext {__version__}")
        raise typer.Exit


@app.callback()
def _set_up_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Route log messages to stdout, and warnings to stderr, until the command ends."""
    context.with_resource(redirect_logs(on_info=typer.echo, on_warning=partial(typer.echo, err=True)))


def main() -> None:
    """Run the command line. A `WtextError`, or a failed system call, exits with its message and no traceback."""
    # Huge pages for large CPU tensors. Without them, page faults take a fifth of a whole-volume prediction.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        app()
    except WtextError as error:
        sys.exit(format_error(error))
    except OSError as error:
        if error.errno is None:
            raise
        location = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {location}{error.strerror}. Check the path, free space, quota and permissions.")
