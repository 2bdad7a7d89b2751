"""Predict draft masks (pre-annotations) for an annotator to correct."""

from collections.abc import Sequence
from pathlib import Path

from nnunet_wtext.datasets.dataset_json import get_declared_labels
from nnunet_wtext.errors import ValidationIssue
from nnunet_wtext.inference.model import Model
from nnunet_wtext.inference.pipeline import find_input_cases
from nnunet_wtext.inference.predict import predict
from nnunet_wtext.inference.rank import get_unlabeled_directory
from nnunet_wtext.io.masks import read_mask
from nnunet_wtext.io.write import compute_mask_checksum
from nnunet_wtext.preprocessing.adding import DRAFTS_JSON
from nnunet_wtext.utils import files

DRAFTS_FORMAT = 1


def write_drafts(
    model: Path,
    names: Sequence[str],
    folder: Path,
    *,
    source: Path | None = None,
    folds: Sequence[int | str] = (),
    device: str | None = None,
) -> tuple[dict[Path, Path], list[ValidationIssue]]:
    """Predict a draft mask into `folder` for each case in `names`. A corrected draft is never overwritten.

    `source` holds the scans, and defaults to the unlabeled scans of the model's dataset.

    Returns:
        The scan path of each draft path, and the errors and warnings of the prediction.
    """
    plan = Model.from_path(model, folds).plan
    source = Path(source or get_unlabeled_directory(plan))
    result = predict(model, source, folder, cases=names, folds=folds, device=device)

    checksums_path = Path(folder, DRAFTS_JSON)
    checksums = files.read_json(checksums_path)["checksums"] if checksums_path.is_file() else {}
    for name, mask_path in result.masks.items():
        draft = read_mask(mask_path, labels=get_declared_labels(plan.description), is_prediction=True)
        checksums[name] = compute_mask_checksum(draft.voxels[0])
    files.write_json(checksums_path, {"format": DRAFTS_FORMAT, "checksums": checksums})

    cases = find_input_cases(source, plan, exclude=Path(folder)).cases
    scan_paths = {case.name: case.images[0] for case in cases}
    scan_by_draft = {result.masks[name]: scan_paths[name] for name in names if name in result.masks}
    return scan_by_draft, result.findings
