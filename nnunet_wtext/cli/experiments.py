"""Commands that evaluate and compare methods."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from nnunet_wtext.cli import common
from nnunet_wtext.errors import DataError, ValidationIssue, WtextError
from nnunet_wtext.utils import files


def run_demo(
    directory: Annotated[Path | None, typer.Argument(help="A new directory. Default: a temporary one.")] = None,
) -> None:
    """Import, plan, train, predict and score on synthetic phantoms, on a CPU."""
    from nnunet_wtext.benchmark.demo import demo

    demo(directory or Path(tempfile.mkdtemp(prefix="wtext-demo-")), say=typer.echo)


def evaluate_predictions(
    references: Path,
    predictions: Path,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A CSV with a row per case and label.")] = None,
    split: Annotated[Path | None, typer.Option(help="Score only this split's test cases.")] = None,
    dataset_json: Annotated[
        Path | None, typer.Option(help="Declares the labels. Default: one beside the directories.")
    ] = None,
    tolerance: common.ToleranceOption = 2.0,
    medpy_voxels: Annotated[
        bool, typer.Option("--medpy-voxels", help="Compute distances as the papers do: as in MedPy, in voxels.")
    ] = False,
) -> None:
    """Compute Dice, Jaccard, HD95, ASD, ASSD and NSD for a directory of masks."""
    from nnunet_wtext.evaluation.folders import evaluate
    from nnunet_wtext.evaluation.metrics import METRICS

    scores = evaluate(
        references,
        predictions,
        cases=_read_test_cases(split, references),
        dataset_json=dataset_json,
        tolerance=tolerance,
        convention="medpy-voxels" if medpy_voxels else "mm",
    )
    if output:
        files.write_csv(output, scores.drop(columns="miss"))
    scores_by_label = scores.assign(both_empty=scores["dice"].isna()).groupby("label", sort=False)
    metric_means = {metric: (metric, "mean") for metric in METRICS}
    summary = scores_by_label.agg(**metric_means, misses=("miss", "sum"), both_empty=("both_empty", "sum"))
    typer.echo(summary.reset_index().to_string(index=False, float_format="%.4f"))
    num_cases = scores["case"].nunique()
    unit = "voxels" if medpy_voxels else "mm"
    typer.echo(f"Mean Dice {summary['dice'].mean():.4f} over {num_cases} cases. Distances are in {unit}.")


def benchmark_methods(
    source: Annotated[Path, typer.Argument(help="A dataset's ID, a task's directory, or a TOML file.")],
    settings: Annotated[list[str] | None, typer.Argument(help="key=value options for every method.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The benchmark's output directory.")] = None,
    methods: Annotated[str | None, typer.Option(help="Methods or trainers, such as stock@2x,cps,wtbcp.")] = None,
    labels: Annotated[str | None, typer.Option(help="Label budgets, such as 3,6 or 5%,10%.")] = None,
    seeds: Annotated[str | None, typer.Option(help="Default: 1,2,3.")] = None,
    configuration: Annotated[str | None, typer.Option("--from", help="Default: 3d_fullres.")] = None,
    presets: common.PresetsOption = None,
    plans: Annotated[str | None, typer.Option("--plans", "-p", help="Plans of that dataset, by name.")] = None,
    split: common.SplitOption = None,
    spacing: common.SpacingOption = "",
    groups: common.GroupsOption = None,
    unlabeled: common.UnlabeledOption = None,
    baseline: Annotated[str | None, typer.Option(help="Default: supervised, else the first.")] = None,
    device: common.DeviceOption = None,
    parallel: Annotated[int | None, typer.Option(help="The number of concurrent jobs.")] = None,
    slurm: Annotated[list[str] | None, typer.Option(help="key=value, such as partition=gpu. Runs on SLURM.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only time a few steps, and show the cost.")] = False,
) -> None:
    """Run methods x label budgets x seeds, and write one report. Run it again to resume."""
    from nnunet_wtext.benchmark.grid import load_grid
    from nnunet_wtext.benchmark.run import estimate_benchmark_cost, run_benchmark
    from nnunet_wtext.datasets.layout import Dataset

    plans_path = None
    is_path = source.exists() or source.suffix or len(source.parts) > 1
    if not is_path:
        dataset = Dataset.find(source.name)
        source = dataset.raw
        if plans:
            plans_path = dataset.get_plans_file(plans)
    elif plans:
        raise WtextError(f"--plans needs an nnU-Net dataset, got the path {source}. Pass the dataset's ID.")
    flags: dict[str, Any] = {
        "methods": common.parse_value(methods) if methods else None,
        "labels": common.parse_value(labels) if labels else None,
        "seeds": common.parse_value(seeds) if seeds else None,
        "out": out,
        "configuration": configuration,
        "presets": presets,
        "split": split,
        "spacing": common.parse_spacing(spacing),
        "groups": groups,
        "unlabeled": unlabeled,
        "baseline": baseline,
        "device": device,
        "parallel": parallel,
        "options": common.parse_settings(settings),
        "task": source if source.is_dir() else None,
        "plans": plans_path,
        "slurm": _parse_slurm_settings(slurm),
    }
    explicit_flags = {name: value for name, value in flags.items() if value or value == 0}
    toml_path = None if source.is_dir() else source
    grid = load_grid(toml_path, explicit_flags)
    if dry_run:
        typer.echo(estimate_benchmark_cost(grid))
        return
    result = run_benchmark(grid, say=typer.echo)
    for job_name, error in result.failures.items():
        typer.echo(f"{job_name} failed: {error}", err=True)
    typer.echo("\n".join([*result.verdicts, f"Report: {result.report}"]))
    if result.failures:
        raise typer.Exit(1)


def compare_methods(
    sources: Annotated[list[Path], typer.Argument(help="Models, or directories of masks. The first is the baseline.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The report's directory.")],
    reference: Annotated[Path | None, typer.Option(help="The reference masks, to compare mask directories.")] = None,
    images: Annotated[Path | None, typer.Option(help="Their scans, to draw the worst cases on.")] = None,
    split: Annotated[Path | None, typer.Option(help="Of those masks, score only this split's test cases.")] = None,
    groups: common.GroupsOption = None,
    dataset_json: Annotated[Path | None, typer.Option(help="Declares the labels of those masks.")] = None,
    tolerance: common.ToleranceOption = 2.0,
) -> None:
    """Compare trained models on the validation cases that they share, or directories of masks."""
    from nnunet_wtext.benchmark.compare import compare

    report = compare(
        sources,
        out,
        reference=reference,
        images=images,
        cases=_read_test_cases(split, reference),
        groups=groups,
        dataset_json=dataset_json,
        tolerance=tolerance,
    )
    typer.echo("\n".join([*report.verdicts, f"Report: {report.page}"]))


def _read_test_cases(split: Path | None, reference_directory: Path | None) -> list[str] | None:
    """Return the names of the split's test cases, or None without a split."""
    from nnunet_wtext.datasets import split_file
    from nnunet_wtext.datasets.cases import list_scans

    if split is None:
        return None
    split = split_file.resolve_split(split)
    _, _, test_entries = split_file.read_split_names(split)
    if not test_entries:
        raise DataError(ValidationIssue(split, "has no test cases", "list them under `test`, or omit --split"))
    if not (reference_directory and split_file.is_published_split(split)):
        return test_entries
    case_names = split_file.get_case_names(list_scans(reference_directory).scans)
    return split_file.select_case_names(split, test_entries, case_names)


def _parse_slurm_settings(pairs: list[str] | None) -> dict[str, Any]:
    """Parse key=value arguments. A comma-separated value stays one string, as SLURM expects."""
    settings = common.parse_settings(pairs)
    return {key: ",".join(map(str, value)) if isinstance(value, list) else value for key, value in settings.items()}
