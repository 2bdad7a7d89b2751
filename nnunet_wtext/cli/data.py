"""Commands that prepare data and plans."""

from pathlib import Path
from typing import Annotated, Any

import typer

from nnunet_wtext.cli import common
from nnunet_wtext.errors import WtextError, format_name_list

DEFAULT_PLANS_NAME = "nnUNetPlans"


def import_dataset(
    dataset_id: Annotated[int, typer.Option("--id", help="The dataset's ID.")],
    source: Annotated[Path | None, typer.Argument(help="A task's directory, instead of --images and --masks.")] = None,
    images: Annotated[Path | None, typer.Option(help="A directory of scans: files or DICOM series.")] = None,
    masks: Annotated[Path | None, typer.Option(help="A directory of masks, named after the scans.")] = None,
    unlabeled: common.UnlabeledOption = None,
    modality: Annotated[str, typer.Option(help="Such as CT, or T1,T2 for two channels. Default: from the files.")] = "",
    labels: Annotated[str, typer.Option(help="The class names in the order of their values: liver,tumour.")] = "",
    name: Annotated[str | None, typer.Option(help="Default: the name of the parent directory of --images.")] = None,
    groups: common.GroupsOption = None,
    split: common.SplitOption = None,
    keep_labels: Annotated[
        str, typer.Option(help="Hide all labels but the first K, such as 4 or 10%.", metavar="K")
    ] = "",
    spacing: common.SpacingOption = "",
    ignore_value: Annotated[
        str | None, typer.Option(help="The mask value, or colour such as '#ffffff', of voxels that are not annotated.")
    ] = None,
) -> None:
    """Make an nnU-Net dataset from your directories or a task, or add unlabeled scans to one."""
    from nnunet_wtext.preprocessing import importer

    options: dict[str, Any] = {
        "unlabeled": unlabeled,
        "groups": groups,
        "split": split,
        "keep_labels": int(keep_labels) if keep_labels.isdecimal() else keep_labels or None,
        "spacing": common.parse_spacing(spacing),
        "ignore_value": ignore_value,
    }
    options = {key: value for key, value in options.items() if value not in (None, [])}
    has_directory_flags = any([images, masks, modality, labels, name])
    if images and masks and not source:
        options["modality"] = modality.split(",") if modality else []
        options["labels"] = labels.split(",") if labels else []
        result = importer.import_folders(images, masks, dataset_id, name=name, **options)
    elif source and not has_directory_flags:
        result = importer.import_task(source, dataset_id, **options)
    elif unlabeled and not (source or has_directory_flags) and options.keys() <= {"unlabeled", "groups"}:
        result = importer.add_unlabeled(dataset_id, unlabeled, groups=groups)
    else:
        raise WtextError("Pass both --images and --masks, or a task directory, or only --unlabeled and --groups.")
    common.print_issues(result.warnings)
    counts = f"{result.labelled} labelled, {result.unlabelled} unlabelled and {result.test} test cases"
    typer.echo("\n".join([*result.found, f"{result.dataset.raw}: {counts}", result.patients]))
    if source or images:
        typer.echo(f"Next: nnUNetv2_plan_and_preprocess -d {dataset_id}")


def report_dataset_issues(dataset: common.DatasetArgument) -> None:
    """Report every problem in a dataset, each with its file and its fix."""
    from nnunet_wtext.preprocessing.checks import check_dataset

    issues = check_dataset(dataset)
    num_errors = sum(issue.fatal for issue in issues)
    try:
        common.print_issues(issues)
    finally:
        typer.echo(f"{num_errors} error(s), {len(issues) - num_errors} warning(s)")


def add_configuration(
    dataset: common.DatasetArgument,
    name: Annotated[str, typer.Argument(help="The new configuration's name.")],
    settings: Annotated[list[str] | None, typer.Argument(help="key=value, as in docs/options.md.")] = None,
    base: Annotated[str, typer.Option("--from", help="The configuration to start from.")] = "3d_fullres",
    presets: common.PresetsOption = None,
    plans: common.PlansOption = DEFAULT_PLANS_NAME,
) -> None:
    """Add a configuration to the plans, and print its training command and its cost."""
    from nnunet_wtext.preprocessing.configure import configure
    from nnunet_wtext.trainers.timing import describe_hardware, estimate_training_seconds
    from nnunet_wtext.utils.runtime import find_device, format_duration

    values = common.parse_settings(settings)
    result = configure(dataset, name, values, base=base, presets=presets or (), plans_name=plans)
    options = result.options
    if options.minutes:
        duration = f"{options.minutes:g} minutes"
    else:
        duration = f"{options.epochs * options.steps_per_epoch:,} steps"
    patch_size = "x".join(map(str, result.plan.patch_size))
    spacing = "x".join(f"{length:.3g}" for length in result.plan.spacing)
    typer.echo(f"'{name}': {duration} on batches of {result.plan.batch_size} patches of {patch_size}, at {spacing} mm.")
    is_cpu_preset = any(preset.startswith("cpu-") for preset in presets or ())
    if not options.minutes:
        device = find_device("cpu" if is_cpu_preset else None)
        training_time = format_duration(estimate_training_seconds(result.plan, device))
        typer.echo(f"A WT-BCP training takes about {training_time}, as measured here on {describe_hardware(device)}.")

    preprocess_command = f"nnUNetv2_preprocess -d {result.dataset.number} -c {name} -np 4"
    train_command = f"nnUNetv2_train {result.dataset.number} {name} 0 -tr nnUNetTrainerWTBCP"
    if plans != DEFAULT_PLANS_NAME:
        preprocess_command += f" -plans_name {plans}"
        train_command += f" -p {plans}"
    if is_cpu_preset:
        train_command += " -device cpu"
    if result.needs_preprocessing:
        typer.echo(f"First: {preprocess_command}")
    typer.echo(f"Train: {train_command}")


def prepare_training(
    dataset: common.DatasetArgument,
    configuration: Annotated[str, typer.Argument()] = "3d_fullres",
    trainer: Annotated[str, typer.Option("--trainer", "-tr")] = "nnUNetTrainerWTBCP",
    plans: common.PlansOption = DEFAULT_PLANS_NAME,
) -> None:
    """Run the preprocessing that a trainer does on first use, so that training needs no raw directory."""
    from nnunet_wtext.trainers.prepare import prepare

    directory = prepare(dataset, configuration, trainer, plans_name=plans)
    typer.echo(f"Ready to train from {directory}")


def add_labeled_cases(
    dataset: common.DatasetArgument,
    masks: Annotated[Path, typer.Option(help="Masks for unlabeled scans, such as corrected drafts.")],
    unchanged: Annotated[bool, typer.Option("--unchanged", help="Also add drafts that were not corrected.")] = False,
    validate: Annotated[
        bool,
        typer.Option(
            "--validate",
            help="Also validate on the new patients. Models that saw them unlabeled cannot be retrained then.",
        ),
    ] = False,
) -> None:
    """Turn unlabeled scans into labeled cases, and print the commands for the next round."""
    from nnunet_wtext.preprocessing.adding import add_labels
    from nnunet_wtext.preprocessing.retraining import get_retraining_commands

    result = add_labels(dataset, masks, unchanged=unchanged, validate=validate)
    common.print_issues(result.warnings)
    if not result.cases:
        raise WtextError("Nothing was added.")
    names = format_name_list(result.cases)
    typer.echo(f"Added {names}. There are now {result.labelled} labelled cases in {result.folds} folds.")
    typer.echo("\n".join(["Next:", *get_retraining_commands(result.dataset)]))
