"""Rank unlabeled scans for annotation by a model's uncertainty: the function behind `wtext rank`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.decathlon import find_groups_tables
from nnunet_wtext.datasets.layout import IMAGES_UNLABELED, Dataset
from nnunet_wtext.datasets.patient_links import read_links
from nnunet_wtext.datasets.patients import PatientMap, find_patients
from nnunet_wtext.errors import ValidationIssue
from nnunet_wtext.inference.model import Model, PreprocessedInput
from nnunet_wtext.inference.pipeline import find_input_cases, process_cases
from nnunet_wtext.inference.uncertainty import UncertaintyEstimator
from nnunet_wtext.plans.plan import Plan
from nnunet_wtext.utils.runtime import find_device

MIN_DUPLICATE_CORRELATION = 0.9
"""Two scans whose edge thumbnails correlate more strongly are near-duplicates."""


def get_unlabeled_directory(plan: Plan) -> Path:
    """Return the directory of raw unlabeled scans in the dataset of `plan`."""
    return Dataset(plan.dataset_name).raw / IMAGES_UNLABELED


def rank(
    model: Path, source: Path | None = None, *, folds: Sequence[int | str] = (), device: str | None = None
) -> tuple[pd.DataFrame, list[ValidationIssue]]:
    """Rank the scans in `source` by descending disagreement, with redundant scans last.

    A scan is redundant if a scan of the same patient, or a near-duplicate, has a higher disagreement. Its `twin_of`
    names that scan. `source` defaults to the unlabeled scans of the model's dataset.

    Returns:
        A table with the columns rank, case, disagreement and twin_of, and the errors and warnings.
    """
    loaded_model = Model.from_path(model, folds)
    source = Path(source or get_unlabeled_directory(loaded_model.plan))
    estimator = UncertaintyEstimator(loaded_model, find_device(device))
    cases, warnings = find_input_cases(source, loaded_model.plan)

    def score_case(case: Case, preprocessed: PreprocessedInput) -> tuple[float, Tensor]:
        image, _ = preprocessed
        return estimator.compute_disagreement(image), _compute_edge_thumbnail(image)

    results, failures = process_cases(
        cases, loaded_model.preprocess_case, score_case, finish=lambda _, result: result, progress_label="Ranking"
    )
    disagreements = {name: disagreement for name, (disagreement, _) in results.items()}
    thumbnails = {name: thumbnail for name, (_, thumbnail) in results.items()}

    groups_tables = find_groups_tables(source) or find_groups_tables(source.resolve().parent)
    patients = find_patients(cases, groups_tables, stored_links=read_links(source.resolve().parent))
    names = sorted(results, key=lambda name: -disagreements[name])
    redundant_cases = _find_redundant_cases(names, thumbnails, patients)
    names.sort(key=lambda name: name in redundant_cases)
    rows = [(index + 1, name, disagreements[name], redundant_cases.get(name, "")) for index, name in enumerate(names)]
    return pd.DataFrame(rows, columns=["rank", "case", "disagreement", "twin_of"]), warnings + failures


def _compute_edge_thumbnail(image: Tensor) -> Tensor:
    """Return a unit vector of low-resolution edges. Plain thumbnails of one organ would all correlate."""
    thumbnail = F.adaptive_avg_pool3d(image[:1], (4, 24, 24))
    return F.normalize(thumbnail.diff(dim=2).diff(dim=3).flatten(), dim=0)


def _find_redundant_cases(
    names: Sequence[str], thumbnails: Mapping[str, Tensor], patients: PatientMap
) -> dict[str, str]:
    """Map each case to the first earlier one in `names` of the same patient, else to an earlier near-duplicate."""
    if not names:
        return {}
    features = torch.stack([thumbnails[name] for name in names])
    first_case_by_patient: dict[str, str] = {}
    redundant_cases = {}
    for index, name in enumerate(names):
        correlations = features[:index] @ features[index]
        duplicate_indices = (correlations > MIN_DUPLICATE_CORRELATION).nonzero()
        first_case = first_case_by_patient.setdefault(patients.get_patient_id(name), name)
        if first_case != name:
            redundant_cases[name] = first_case
        elif len(duplicate_indices):
            redundant_cases[name] = names[int(duplicate_indices[0])]
    return redundant_cases
