"""Validate cases, and write them in the format of a raw nnU-Net dataset."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.dataset_json import DATASET_JSON, DatasetJson
from nnunet_wtext.datasets.layout import IMAGES_TR
from nnunet_wtext.datasets.patient_links import Link
from nnunet_wtext.datasets.patients import PatientMap
from nnunet_wtext.errors import (
    ValidationIssue,
    find_duplicates,
    raise_if_fatal,
)
from nnunet_wtext.io.formats import TIFF_ENDINGS
from nnunet_wtext.io.reader_geometry import select_reader
from nnunet_wtext.io.scan import Scan
from nnunet_wtext.io.tiff import write_spacing_sidecar
from nnunet_wtext.io.write import write_scan
from nnunet_wtext.preprocessing.checks import SubsetCase
from nnunet_wtext.preprocessing.inspection import (
    CaseInspection,
    collect_issues,
    group_by_patient,
    inspect_case,
    skip_refused_series,
)
from nnunet_wtext.preprocessing.published_layouts import share_hdf5_spacing
from nnunet_wtext.utils import files
from nnunet_wtext.utils.runtime import map_scans


def convert_cases(
    new_cases: Sequence[SubsetCase],
    old_cases: Sequence[SubsetCase],
    dataset_json: DatasetJson,
    groups_tables: Sequence[Path],
    links: Sequence[Link],
    output_directory: Path,
    source_directory: Path,
) -> tuple[list[CaseInspection], PatientMap, list[ValidationIssue]]:
    """Write `new_cases`, validated against each other and `old_cases`. Return inspections, patients and warnings."""
    _check_unique_names([case for _, case in [*old_cases, *new_cases]])
    subsets = [subset for subset, _ in new_cases]
    new_cases = list(zip(subsets, share_hdf5_spacing([case for _, case in new_cases]), strict=True))
    write_new_case = partial(write_case, output_directory, dataset_json["file_ending"])
    jobs = [partial(inspect_case, subset, case, dataset_json) for subset, case in old_cases]
    jobs += [partial(inspect_case, subset, case, dataset_json, write_new_case) for subset, case in new_cases]
    inspections, issues = skip_refused_series(map_scans(lambda job: job(), jobs, "Importing"))
    patients = group_by_patient(inspections, groups_tables, links)
    issues += collect_issues(inspections, patients, dataset_json, source_directory / DATASET_JSON)
    raise_if_fatal(issues)
    return inspections, patients, issues


def _check_unique_names(cases: Sequence[Case]) -> None:
    names = [case.name.casefold() for case in cases]  # some file systems are case-insensitive
    case_by_name = dict(zip(names, cases, strict=True))
    issues = []
    for name in find_duplicates(names):
        case = case_by_name[name]
        issues.append(ValidationIssue(case.images[0], f"the dataset already has a case '{case.name}'", "rename it"))
    raise_if_fatal(issues)


def select_reader_name(inspections: Sequence[CaseInspection]) -> str:
    """Return the name of the image reader that suits the orientations of the labeled cases."""
    labeled = [inspection for inspection in inspections if inspection.subset == IMAGES_TR]
    orientations = [inspection.orientation for inspection in labeled if inspection.orientation]
    is_2d = all(inspection.is_single_slice for inspection in labeled)
    return select_reader(orientations, is_2d)


def write_case(
    dataset_directory: Path, file_ending: str, subset: str, case: Case, scans: list[Scan], mask: Scan | None
) -> None:
    """Write one file per channel and the mask, all with the header of `scans[0]`, as nnU-Net's readers require."""
    first_scan = scans[0]
    has_output_format = first_scan.header.ending == file_ending
    header = first_scan.header
    if not has_output_format or file_ending == ".nii.gz":
        header = replace(header, dimensions=3)
    can_copy_first_scan = (
        has_output_format
        and first_scan.is_nnunet_readable
        and len(first_scan.voxels) == 1
        and header.dimensions == first_scan.header.dimensions
    )

    def write_channel(path: Path, scan: Scan, channel: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if scan is first_scan and can_copy_first_scan:
            with files.report_write_errors(path):
                shutil.copyfile(scan.path, path)
        else:
            write_scan(path, scan.voxels[channel], first_scan.affine, header, for_itk=True)
        if file_ending in TIFF_ENDINGS and header.sidecar:
            write_spacing_sidecar(path.with_name(f"{case.name}.json"), first_scan.affine)

    channels = [(scan, channel) for scan in scans for channel in range(len(scan.voxels))]
    for index, (scan, channel) in enumerate(channels):
        write_channel(dataset_directory / subset / f"{case.name}_{index:04d}{file_ending}", scan, channel)
    if mask:
        mask_directory = dataset_directory / subset.replace("images", "labels")
        write_channel(mask_directory / f"{case.name}{file_ending}", mask, channel=0)
