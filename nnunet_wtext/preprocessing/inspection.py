"""Validate single cases, and find the issues that involve several cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nnunet_wtext.datasets.cases import Case, read_images
from nnunet_wtext.datasets.dataset_json import (
    DatasetJson,
    get_declared_labels,
    get_foreground_classes,
    get_num_channels,
)
from nnunet_wtext.datasets.layout import IMAGES_TR, IMAGES_TS, IMAGES_UNLABELED
from nnunet_wtext.datasets.patient_links import Link
from nnunet_wtext.datasets.patients import SEPARATE_PATIENTS_FIX, PatientMap
from nnunet_wtext.datasets.provenance import LabelProvenance
from nnunet_wtext.errors import DataError, ValidationIssue, format_name_list
from nnunet_wtext.io.content_hash import compute_scan_hash
from nnunet_wtext.io.dicom import DicomSeries
from nnunet_wtext.io.geometry import SHEAR_FIX, ScanOrientation
from nnunet_wtext.io.masks import get_label_values, read_mask
from nnunet_wtext.io.scan import Scan

CaseCallback = Callable[[str, Case, list[Scan], Scan | None], None]
"""Called with the subset, the case, its image scans and its mask."""

AIR_THRESHOLD_HU = -700
FAT_THRESHOLD_HU = -20
MAX_FEATURE_DISTANCE = 1.1
"""An unlabeled scan is an outlier if a feature is farther than this from that of every labeled scan."""


@dataclass
class CaseInspection:
    """The issues and metadata of a case, without its voxels."""

    subset: str
    """The name of the image directory: imagesTr, imagesUnlabeled or imagesTs."""
    case: Case
    issues: list[ValidationIssue] = field(default_factory=list)
    content_hash: str = ""
    """Empty if the images could not be read."""
    orientation: ScanOrientation | None = None
    is_single_slice: bool = False
    label_values: list[int] | None = None
    """The values in the mask, or None if no mask was read."""
    features: dict[str, np.ndarray] = field(default_factory=dict)
    low_intensity: float = np.nan
    """The result of `compute_low_intensity` for the first channel."""
    is_new: bool = False
    """Whether the case is being written to the dataset."""


def inspect_case(
    subset: str,
    case: Case,
    dataset_json: DatasetJson,
    on_valid_case: CaseCallback | None = None,
    *,
    is_stored: bool = False,
) -> CaseInspection:
    """Read and validate `case`. If it is valid, pass its scans to `on_valid_case`, so that they are read only once.

    A case counts as new if `on_valid_case` is given, unless `is_stored` says that the dataset already has it.
    """
    inspection = CaseInspection(subset, case, is_new=on_valid_case is not None and not is_stored)
    if case.name.endswith("_seg"):
        message = "nnU-Net takes a case named *_seg for a mask"
        inspection.issues.append(ValidationIssue(case.images[0], message, "rename it"))

    scans: list[Scan] = []
    try:
        scans = read_images(case, get_num_channels(dataset_json))
    except DataError as error:
        inspection.issues += error.findings

    mask = None
    try:
        if case.mask:
            reference = scans[0] if scans else None
            mask = read_mask(case.mask, reference=reference, labels=get_declared_labels(dataset_json))
            inspection.label_values = get_label_values(mask.voxels)
        if on_valid_case and not inspection.issues:
            on_valid_case(subset, case, scans, mask)
    except DataError as error:
        inspection.issues += error.findings

    for scan in scans:
        if scan.is_sheared and scan.header.second_affine is None:
            inspection.issues.append(ValidationIssue(scan.path, "has a sheared header", SHEAR_FIX, fatal=False))
    if scans:
        inspection.content_hash = compute_scan_hash(scans)
        inspection.orientation = scans[0].orientation
        inspection.features = _compute_scan_features(scans[0])
        inspection.low_intensity = compute_low_intensity(scans[0].voxels[0])
        inspection.is_single_slice = 1 in scans[0].shape
    return inspection


def compute_low_intensity(channel: np.ndarray) -> float:
    """Return the 2nd percentile of a (z, y, x) `channel`. In CT, that is air or fat."""
    return float(np.quantile(channel[::2, ::2, ::2], 0.02))


def _compute_scan_features(scan: Scan) -> dict[str, np.ndarray]:
    """Compute features for outlier detection. A difference of 1 is a factor of 2, or one standard deviation."""
    stride = max(1, round((scan.voxels[0].size / 1e5) ** (1 / 3)))
    sample = scan.voxels[0, ::stride, ::stride, ::stride].astype(np.float64)
    quantiles = np.quantile(sample, [0.05, 0.25, 0.5, 0.75, 0.95])
    normalized_quantiles = (quantiles - sample.mean()) / (sample.std() + 1e-8)
    has_air_in_hounsfield_units = quantiles[0] < -500
    return {
        "voxel size": np.log2(np.sort(scan.spacing)),
        "field of view": np.log2(np.sort(scan.spacing * scan.shape)),
        "intensities": np.append(normalized_quantiles, 2 if has_air_in_hounsfield_units else 0),
    }


def skip_refused_series(inspections: Sequence[CaseInspection]) -> tuple[list[CaseInspection], list[ValidationIssue]]:
    """Return `inspections` without the unlabeled DICOM series that cannot be read, and a warning for each cause."""
    kept_inspections = []
    warnings = []
    for inspection in inspections:
        is_unlabeled_series = inspection.subset == IMAGES_UNLABELED and isinstance(
            inspection.case.images[0], DicomSeries
        )
        if is_unlabeled_series and not inspection.content_hash:
            warnings += [
                replace(issue, problem=f"skipped: {issue.problem}", fatal=False) for issue in inspection.issues
            ]
        else:
            kept_inspections.append(inspection)
    return kept_inspections, warnings


def group_by_patient(
    inspections: Sequence[CaseInspection], groups_tables: Sequence[Path], links: Sequence[Link] = ()
) -> PatientMap:
    """Map the cases to patients by their names, their content hashes, `groups_tables` and `links`."""
    # Labeled cases come last, so that their hash is kept if another subset has a case of the same name.
    labeled_last = sorted(inspections, key=lambda inspection: inspection.subset == IMAGES_TR)
    content_hashes = {inspection.case.name: inspection.content_hash for inspection in labeled_last}
    return PatientMap(sorted(content_hashes), groups_tables, content_hashes, links)


def collect_issues(
    inspections: Sequence[CaseInspection], patients: PatientMap, dataset_json: DatasetJson, dataset_json_path: Path
) -> list[ValidationIssue]:
    """Return the issues of each case, followed by those that involve several cases."""
    readable = [inspection for inspection in inspections if inspection.content_hash]
    labeled = [inspection for inspection in inspections if inspection.subset == IMAGES_TR]
    issues = [issue for inspection in inspections for issue in inspection.issues]
    issues += _find_duplicate_scans(readable, LabelProvenance.from_dataset_json(dataset_json).model_labeled)
    issues += _find_test_leakage(inspections, patients)
    issues += _find_other_modalities(readable)
    issues += _find_outlier_cases(readable)
    issues += _find_absent_classes(labeled, dataset_json, dataset_json_path)
    issues += patients.find_issues([inspection.case.name for inspection in labeled], dataset_json_path.parent)
    return issues


def _find_duplicate_scans(
    inspections: Sequence[CaseInspection], model_labeled: frozenset[str]
) -> list[ValidationIssue]:
    """Report scans with equal content. That is fatal if exactly one of the two is a test case.

    Copies that are both in `model_labeled` are expected, since `distill` writes one per teacher.
    """
    first_by_hash: dict[str, CaseInspection] = {}
    issues = []
    for inspection in inspections:
        original = first_by_hash.get(inspection.content_hash)
        if original is None:
            first_by_hash[inspection.content_hash] = inspection
            continue
        if {inspection.case.name, original.case.name} <= model_labeled:
            continue
        is_leak = (inspection.subset == IMAGES_TS) != (original.subset == IMAGES_TS)
        message = f"is the same scan as {original.case.images[0]}"
        fix = "remove one of the two" if is_leak else "none needed: the two count as one patient"
        issues.append(ValidationIssue(inspection.case.images[0], message, fix, fatal=is_leak))
    return issues


def _find_test_leakage(inspections: Sequence[CaseInspection], patients: PatientMap) -> list[ValidationIssue]:
    """Report the labeled and unlabeled cases whose patient also has a test case."""
    test_names = [inspection.case.name for inspection in inspections if inspection.subset == IMAGES_TS]
    training_cases = [inspection.case for inspection in inspections if inspection.subset != IMAGES_TS]
    test_name_by_patient = {patients.get_patient_id(name): name for name in test_names}
    fix = f"put all of a patient's scans on one side of the split; {SEPARATE_PATIENTS_FIX}"
    issues = []
    for case in training_cases:
        test_name = test_name_by_patient.get(patients.get_patient_id(case.name))
        if test_name is not None:
            message = f"would be trained on, but is of the same patient as the test case '{test_name}'"
            issues.append(ValidationIssue(case.images[0], message, fix))
    return issues


def _find_other_modalities(inspections: Sequence[CaseInspection]) -> list[ValidationIssue]:
    """Refuse new unlabeled scans that have Hounsfield units if no labeled scan has them, and the reverse."""
    labeled_lows = [inspection.low_intensity for inspection in inspections if inspection.subset == IMAGES_TR]
    if not labeled_lows:
        return []
    is_ct_dataset = max(labeled_lows) < AIR_THRESHOLD_HU
    is_other_dataset = min(labeled_lows) >= FAT_THRESHOLD_HU
    fix = "move it out of the unlabeled scans or, if it has their modality, convert it to the labeled scans' units"
    issues = []
    for inspection in inspections:
        if inspection.subset != IMAGES_UNLABELED or not inspection.is_new:
            continue
        if is_ct_dataset and inspection.low_intensity >= FAT_THRESHOLD_HU:
            problem = "has no air or fat in Hounsfield units, and the labeled scans are CT"
        elif is_other_dataset and inspection.low_intensity < AIR_THRESHOLD_HU:
            problem = "has air in Hounsfield units, as CT does, and no labeled scan has"
        else:
            continue
        issues.append(ValidationIssue(inspection.case.images[0], problem, fix))
    return issues


def _find_outlier_cases(inspections: Sequence[CaseInspection]) -> list[ValidationIssue]:
    """Report the unlabeled scans with a feature that is far from that of every labeled scan."""
    labeled_features = [inspection.features for inspection in inspections if inspection.subset == IMAGES_TR]
    if not labeled_features:
        return []
    references = {}
    for name in labeled_features[0]:
        references[name] = np.stack([features[name] for features in labeled_features])

    issues = []
    for inspection in inspections:
        if inspection.subset != IMAGES_UNLABELED:
            continue
        outlier_features = []
        for name, feature in inspection.features.items():
            distances = np.abs(references[name] - feature).max(axis=1)
            if distances.min() > MAX_FEATURE_DISTANCE:
                outlier_features.append(name)
        if outlier_features:
            message = f"is unlike every labeled scan in its {' and '.join(outlier_features)}"
            fix = "remove it if it is another kind of scan; otherwise label a similar one"
            issues.append(ValidationIssue(inspection.case.images[0], message, fix, fatal=False))
    return issues


def _find_absent_classes(
    labeled: Sequence[CaseInspection], dataset_json: DatasetJson, dataset_json_path: Path
) -> list[ValidationIssue]:
    """Report the declared classes that are in no mask. That is fatal if it applies to all of them."""
    present_values: set[int] = set()
    for inspection in labeled:
        if inspection.label_values is None:  # an unreadable mask is already reported, and may contain the classes
            return []
        present_values.update(inspection.label_values)

    classes = get_foreground_classes(dataset_json)
    absent_names = [repr(name) for name, values in classes.items() if present_values.isdisjoint(values)]
    if len(absent_names) == len(classes):
        fix = "check that the masks were saved with their labels"
        return [ValidationIssue(dataset_json_path, "no labeled case has any foreground", fix)]
    if absent_names:
        message = f"no labeled case contains {format_name_list(absent_names)}, so no model can learn that"
        fix = "label a case that contains it, or remove the label"
        return [ValidationIssue(dataset_json_path, message, fix, fatal=False)]
    return []
