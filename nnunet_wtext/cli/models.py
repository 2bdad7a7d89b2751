"""Commands that use a trained model."""

import gc
import shlex
from pathlib import Path
from typing import Annotated

import typer

from nnunet_wtext.checkpoints.names import FINAL
from nnunet_wtext.cli import common
from nnunet_wtext.errors import WtextError, format_name_list
from nnunet_wtext.utils import files

NUM_PREVIEW_ROWS = 10
"""The rows of the ranking that are printed when it is also written to a file."""


def predict_masks(
    model: common.ModelOption,
    source: Annotated[Path, typer.Option("--input", "-i", help="A scan, or a directory of scans.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A directory, or a file for one scan.")],
    folds: common.FoldsOption = None,
    checkpoint: common.CheckpointOption = FINAL,
    device: common.DeviceOption = None,
    mirror: Annotated[bool, typer.Option(help="Use the model's test-time mirroring, if it has any.")] = True,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Also write nnU-Net's .npz files.")] = False,
    memory_mb: Annotated[int, typer.Option(min=1, help="Working memory for resampling.")] = 256,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace edited files, and masks of other scans of the same name.")
    ] = False,
    overlays: Annotated[bool, typer.Option("--overlays", help="Also draw overlays.pdf, flagged scans first.")] = False,
    postprocess: Annotated[bool, typer.Option(help="Apply what nnUNetv2_find_best_configuration chose.")] = True,
    half: Annotated[bool, typer.Option("--half/--float32", help="Half precision, where the device has it.")] = True,
) -> None:
    """Segment scans with one of our models, a default nnU-Net model or an export."""
    # torch's modules live as long as the process. Scanning them for garbage, now and at exit, costs a second.
    gc.disable()
    from nnunet_wtext.inference.predict import predict

    gc.freeze()
    gc.enable()
    result = predict(
        model,
        source,
        output,
        folds=folds or (),
        checkpoint=checkpoint,
        device=device,
        mirror=mirror,
        probabilities=probabilities,
        memory_mb=memory_mb,
        overwrite=overwrite,
        overlays=overlays,
        postprocess=postprocess,
        half=half,
    )
    typer.echo(f"{len(result.masks)} mask(s) written to {output}")
    if result.flags:
        flagged_cases = [f"{case} ({flags[0]})" for case, flags in result.flags.items()]
        typer.echo(f"Look at {format_name_list(flagged_cases, 5)}")
    common.print_issues(result.findings)


def rank_scans(
    model: common.ModelOption,
    source: Annotated[
        Path | None, typer.Option("--input", "-i", help="Default: the dataset's unlabeled scans.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A CSV for the whole ranking.")] = None,
    folds: common.FoldsOption = None,
    device: common.DeviceOption = None,
    top: Annotated[int | None, typer.Option(min=1, metavar="K", help="Show only the first K.")] = None,
    drafts: Annotated[Path | None, typer.Option(help="A directory for masks of those K, to correct.")] = None,
) -> None:
    """Rank unlabeled scans by which to annotate next."""
    from nnunet_wtext.inference.drafts import write_drafts
    from nnunet_wtext.inference.rank import rank

    if drafts and not top:
        raise WtextError("--drafts requires the number of drafts to write, such as --top 3.")
    ranking, issues = rank(model, source, folds=folds or (), device=device)
    if output:
        files.write_csv(output, ranking)
    num_rows = top or (NUM_PREVIEW_ROWS if output else len(ranking))
    top_rows = ranking.head(num_rows)
    typer.echo(top_rows.to_string(index=False, float_format="%.3f"))
    if drafts:
        scans_by_draft, draft_issues = write_drafts(
            model, list(top_rows["case"]), drafts, source=source, folds=folds or (), device=device
        )
        issues += [issue for issue in draft_issues if issue not in issues]
        typer.echo("\n".join(f"Correct {draft} on {scan}" for draft, scan in scans_by_draft.items()))
        typer.echo(f"Next: wtext add DATASET --masks {shlex.quote(str(drafts))}")
    common.print_issues(issues)


def export_model(
    model: common.ModelOption,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new directory, or a .zip file.")],
    folds: common.FoldsOption = None,
    checkpoint: common.CheckpointOption = FINAL,
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write each fold's network as ONNX.")] = False,
) -> None:
    """Export a model for distribution, and verify it against its source."""
    from nnunet_wtext.inference.export import export

    path = export(model, output, folds=folds or (), checkpoint=checkpoint, onnx=onnx)
    typer.echo(f"{path} matches its source. Its MODEL_CARD.md says how to run it.")


def distill_model(
    dataset: common.DatasetArgument,
    model: common.ModelOption,
    new_id: Annotated[int, typer.Option("--id", help="The new dataset's ID.")],
    device: common.DeviceOption = None,
) -> None:
    """Label a dataset's unlabeled scans with any model, to train a default nnU-Net on."""
    from nnunet_wtext.benchmark.distill import distill

    new_dataset = distill(model, dataset, new_id, device=device)
    typer.echo(new_dataset.raw)
    typer.echo(f"Next: nnUNetv2_plan_and_preprocess -d {new_id} && nnUNetv2_train {new_id} 3d_fullres all")
