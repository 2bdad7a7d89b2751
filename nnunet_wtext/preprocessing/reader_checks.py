"""Check that nnU-Net's image reader, which is stricter than ours, reads the labeled cases correctly."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnunet_wtext.datasets.cases import Case
from nnunet_wtext.datasets.dataset_json import DatasetJson
from nnunet_wtext.datasets.layout import IMAGES_TR
from nnunet_wtext.errors import ValidationIssue, format_name_list
from nnunet_wtext.integration import compat
from nnunet_wtext.io.formats import ITK_IO_BY_ENDING, TIFF_ENDINGS
from nnunet_wtext.io.geometry import ReferenceOrientation, ScanOrientation
from nnunet_wtext.io.read import read_scan
from nnunet_wtext.io.reader_geometry import (
    ReaderGeometry,
    check_orientations,
    format_aligned_reader_name,
    format_reader_fix,
)
from nnunet_wtext.io.scan import Scan
from nnunet_wtext.preprocessing.inspection import CaseInspection

_MISREAD_FIX = (
    "save it as a single volume on its image's grid, with the declared label values; `wtext import` does that"
)
_MIN_AXIS_COSINE = 0.9
"""An axis of a mask corresponds to that of its image if the cosine of their angle is above this."""


class ReaderChecker:
    """Finds the labeled cases that nnU-Net's planning and preprocessing would reject or misread.

    Pass `record_case` to `inspect_case` for each case, then call `find_issues`.
    """

    def __init__(self, dataset_json: DatasetJson, dataset_json_path: Path) -> None:
        self.dataset_json_path = dataset_json_path
        self.file_ending = dataset_json["file_ending"].lower()
        self.reader_name = dataset_json.get("overwrite_image_reader_writer", "None")
        if self.reader_name == "None":
            self.reader_name = compat.DEFAULT_READERS.get(self.file_ending)
        self.orientations: dict[str, ScanOrientation] = {}
        self.case_name_by_unit: dict[float | None, str] = {}
        self.unreadable_paths: list[Path] = []
        self.misread_paths: list[Path] = []

    def record_case(self, subset: str, case: Case, scans: list[Scan], mask: Scan | None) -> None:
        """Record how the reader would read `case`. Ignore cases outside imagesTr, and third-party readers."""
        first_scan = scans[0]
        default_reader_name = "NaturalImage2DIO" if first_scan.header.dimensions == 2 else "Tiff3DIO"
        geometry = ReaderGeometry(self.reader_name or default_reader_name)
        if subset != IMAGES_TR or not mask or not geometry.is_supported:
            return
        self.orientations[case.name] = first_scan.orientation.permute_axes(geometry.find_axis_permutation(first_scan))
        if _is_mask_misread(geometry, first_scan, mask):
            self.misread_paths.append(mask.path)
        if geometry.reference_orientation:
            return
        supported_dimensions = _get_supported_dimensions(geometry)
        for scan in scans:
            if not scan.is_nnunet_readable or scan.header.dimensions not in supported_dimensions:
                self.unreadable_paths.append(scan.path)
        unit = first_scan.header.unit if self.file_ending in ITK_IO_BY_ENDING else 1
        self.case_name_by_unit[unit] = case.name

    def find_issues(self, inspections: Sequence[CaseInspection]) -> list[ValidationIssue]:
        """Return the issues of the recorded cases."""
        geometry = ReaderGeometry(self.reader_name or "")
        if self.reader_name and not geometry.is_supported and not _is_reader_installed(self.reader_name):
            message = f"names the reader '{self.reader_name}', which is not installed"
            return [ValidationIssue(self.dataset_json_path, message, "correct overwrite_image_reader_writer")]
        issues = [
            ValidationIssue(path, "would be misread by nnU-Net", _MISREAD_FIX) for path in sorted(self.misread_paths)
        ]
        if not self.orientations or geometry.reference_orientation:
            return issues

        orientations = dict(sorted(self.orientations.items()))
        is_2d = all(inspection.is_single_slice for inspection in inspections if inspection.subset == IMAGES_TR)
        reference = ReferenceOrientation.from_unaligned(list(orientations.values()), is_2d)
        fix = format_reader_fix(format_aligned_reader_name(reference))
        if not self.reader_name and self.file_ending not in TIFF_ENDINGS:
            issues.append(ValidationIssue(self.dataset_json_path, f"nnU-Net has no reader for {self.file_ending}", fix))
            return issues
        for path in sorted(self.unreadable_paths):
            issues.append(ValidationIssue(path, "cannot be read by nnU-Net's own reader", fix))
        if len(self.case_name_by_unit) > 1:
            case_names = format_name_list(sorted(self.case_name_by_unit.values()))
            message = f"{case_names} differ in their unit of length, which nnU-Net ignores"
            issues.append(ValidationIssue(self.dataset_json_path, message, fix))
        return issues + check_orientations(orientations, is_2d, self.dataset_json_path.with_name(IMAGES_TR))


def _is_mask_misread(geometry: ReaderGeometry, scan: Scan, mask: Scan) -> bool:
    """Return whether the reader would give the file of `mask` other axes than `scan`, or other values than `mask`."""
    stored_mask = read_scan(mask.path, palette_indices=True)
    reader_scan = scan.permute_axes(geometry.find_axis_permutation(scan))
    reader_mask = stored_mask.permute_axes(geometry.find_axis_permutation(stored_mask))
    if reader_scan.shape != reader_mask.shape:
        return True
    axis_cosines = (reader_scan.direction * reader_mask.direction).sum(0)
    if not (axis_cosines > _MIN_AXIS_COSINE).all():
        return True
    if mask.is_nnunet_readable:
        return False
    return not (geometry.reference_orientation and np.array_equal(stored_mask.voxels, mask.voxels))


def _get_supported_dimensions(geometry: ReaderGeometry) -> tuple[int, ...]:
    if geometry.reader in compat.READERS_OF_2D_AND_3D:
        return (2, 3)
    if geometry.reader == "NaturalImage2DIO":
        return (2,)
    return (3,)


def _is_reader_installed(reader_name: str) -> bool:
    from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name

    try:
        return bool(recursive_find_reader_writer_by_name(reader_name))
    except RuntimeError:
        return False
