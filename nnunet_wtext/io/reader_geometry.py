"""Reproduce the axis order and spacing that the image reader named in the plans gives a scan."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from nnunet_wtext.errors import ValidationIssue, format_name_list
from nnunet_wtext.integration.registry import ALIGNED_READER_PATTERN, ORIENTED_READER_PATTERN
from nnunet_wtext.io.formats import ITK_IO_BY_ENDING, NIFTI_ENDINGS, TIFF_ENDINGS
from nnunet_wtext.io.geometry import (
    IDENTITY,
    SPACING_2D_SENTINEL,
    ReferenceOrientation,
    ScanOrientation,
    find_permutation_to_orientation,
    get_orientation_code,
)
from nnunet_wtext.io.mask_source import SOURCE_KEY
from nnunet_wtext.io.scan import LPS_TO_RAS, Header, Scan, permute_voxel_axes
from nnunet_wtext.io.write import compute_mask_checksum, write_scan

REORIENTING_READER = "SimpleITKIOWithReorient"
_NIBABEL_REORIENTING_READER = "NibabelIOWithReorient"
_STORAGE_ORDER_READERS = ("SimpleITKIO", "NibabelIO", "NaturalImage2DIO", "Tiff3DIO")
GEOMETRY_KEY = "wtext"
"""The key in nnU-Net's case properties of the scan's "affine" and "header", and of the axis permutation, "turn"."""


def format_aligned_reader_name(reference: ReferenceOrientation) -> str:
    """Encode `reference` in a reader name, since nnU-Net's plans store only the name of the reader."""
    rotation = "_".join(map(str, reference.rotation)).replace("-", "m")
    name = f"AlignedReader{reference.code}_{rotation}"
    if reference.slice_axis is not None:
        name += f"_{'flat' if reference.is_2d else 'stack'}{reference.slice_axis}"
    return name


def select_reader(orientations: Sequence[ScanOrientation], is_2d: bool = False) -> str:
    """Return the reader for the labeled scans' `orientations`: nnU-Net's if it aligns them as well, else ours."""
    reference = ReferenceOrientation.from_unaligned(orientations, is_2d)
    matches_ras = all(
        np.array_equal(
            reference.find_axis_permutation(orientation), find_permutation_to_orientation(orientation.direction, "RAS")
        )
        for orientation in orientations
    )
    if matches_ras and reference.is_upright and not is_2d:
        return REORIENTING_READER
    return format_aligned_reader_name(reference)


def format_reader_fix(reader: str) -> str:
    """Return the instructions for switching a dataset to `reader`."""
    return (
        f'put "overwrite_image_reader_writer": "{reader}" in dataset.json, '
        "then run nnUNetv2_plan_and_preprocess with --clean"
    )


def check_orientations(
    orientations: Mapping[str, ScanOrientation], is_2d: bool, directory: Path
) -> list[ValidationIssue]:
    """Report whether the labeled scans' `orientations`, by case name and as the reader returns them, disagree."""
    all_orientations = list(orientations.values())
    reference = ReferenceOrientation.from_mean(all_orientations, is_2d)
    if all((reference.find_axis_permutation(orientation) == IDENTITY).all() for orientation in all_orientations):
        return []
    case_by_description = {}
    for name, orientation in orientations.items():
        description = get_orientation_code(orientation.direction)
        if orientation.slice_axis is not None:
            description += f", slices along axis {orientation.slice_axis}"
        case_by_description[description] = name
    examples = format_name_list([f"{name} as {description}" for description, name in case_by_description.items()])
    problem = f"contains scans that nnU-Net reads in different orientations: {examples}"
    return [ValidationIssue(directory, problem, format_reader_fix(select_reader(all_orientations, is_2d)))]


@dataclass(frozen=True)
class ReaderGeometry:
    """Converts scans in memory to the arrays and properties that the reader named `reader` would return."""

    reader: str
    trained_spacing: Sequence[float] | None = None
    """The median spacing of the labeled scans, (z, y, x), as that reader reported it."""

    @property
    def reference_orientation(self) -> ReferenceOrientation | None:
        """The orientation that an AlignedReader's name encodes. None for other readers."""
        match = ALIGNED_READER_PATTERN.fullmatch(self.reader)
        if not match:
            return None
        return ReferenceOrientation(
            code=match[1],
            rotation=tuple(map(int, match[2].replace("m", "-").split("_")[1:])),
            slice_axis=int(match[4]) if match[4] else None,
            is_2d=match[3] == "flat",
        )

    @property
    def orientation_code(self) -> str | None:
        """The orientation to which the reader permutes scans. None if it does not reorient them."""
        match = ALIGNED_READER_PATTERN.fullmatch(self.reader) or ORIENTED_READER_PATTERN.fullmatch(self.reader)
        if match:
            return match[1]
        return "RAS" if self.reader in (REORIENTING_READER, _NIBABEL_REORIENTING_READER) else None

    @property
    def is_supported(self) -> bool:
        """False for a third-party reader, which must be run on the files themselves."""
        return self.orientation_code is not None or self.reader in _STORAGE_ORDER_READERS

    @property
    def nearest_nnunet_reader(self) -> str:
        """The name of the most similar reader that ships with nnU-Net."""
        reference = self.reference_orientation
        if not (reference or ORIENTED_READER_PATTERN.fullmatch(self.reader)):
            return self.reader
        is_upright = not reference or (reference.is_upright and not reference.is_2d)
        return REORIENTING_READER if self.orientation_code == "RAS" and is_upright else "SimpleITKIO"

    def find_axis_permutation(self, scan: Scan) -> np.ndarray:
        """Return the signed permutation that the reader applies to the axes of `scan`."""
        if reference := self.reference_orientation:
            return reference.find_axis_permutation(scan.orientation)
        if self.reader == _NIBABEL_REORIENTING_READER:
            permutation = np.zeros((3, 3), int)
            for axis, (new_axis, sign) in enumerate(nibabel.io_orientation(_get_nibabel_affine(scan))):
                permutation[axis, int(new_axis)] = sign
            return permutation
        if self.orientation_code and not self._is_reorientation_skipped(scan):
            return find_permutation_to_orientation(scan.direction, self.orientation_code)
        return IDENTITY

    def convert_scans(self, scans: Sequence[Scan]) -> tuple[np.ndarray, dict[str, Any]]:
        """Return a float32 (C, Z, Y, X) image and its properties, like `read_images`. `scans` must share one grid."""
        permutation = self.find_axis_permutation(scans[0])
        arrays = [permute_voxel_axes(scan.voxels, permutation) for scan in scans]
        num_channels = sum(map(len, arrays))
        image = np.concatenate(arrays, out=np.empty((num_channels, *arrays[0].shape[1:]), np.float32))
        return image, self.get_properties(scans[0])

    def get_properties(self, scan: Scan) -> dict[str, Any]:
        """Return the case properties, with the keys of nnU-Net's own writers, which `nnUNetv2_ensemble` uses."""
        permutation = self.find_axis_permutation(scan)
        reoriented = scan.permute_axes(permutation)
        is_skipped = self._is_reorientation_skipped(scan)
        ndim = 3 if self.orientation_code and not is_skipped else scan.header.dimensions
        nibabel_scan = replace(scan, affine=_get_nibabel_affine(scan))
        header = asdict(scan.header) | {"nifti": list(scan.header.nifti)}  # nnU-Net's JSON cannot store bytes
        return {
            "spacing": self._compute_spacing(scan, reoriented, permutation).tolist(),
            "sitk_stuff": {
                "spacing": tuple(reoriented.spacing[::-1][:ndim].tolist()),
                "origin": tuple(reoriented.affine[:ndim, 3].tolist()),
                "direction": tuple(reoriented.direction[:ndim, :ndim].ravel().tolist()),
                "original_orientation": None if is_skipped else get_orientation_code(scan.direction),
            },
            "nibabel_stuff": {
                "original_affine": nibabel_scan.affine,
                "reoriented_affine": nibabel_scan.permute_axes(permutation).affine,
            },
            GEOMETRY_KEY: {"turn": permutation, "affine": scan.affine, "header": header},
        }

    def reorient_probabilities(
        self, probabilities: np.ndarray, properties: dict[str, Any]
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Convert (C, Z, Y, X) `probabilities` and their `properties` from any reader's axis order to this one's."""
        geometry = properties[GEOMETRY_KEY]
        voxels = permute_voxel_axes(probabilities, geometry["turn"].T)
        scan = Scan(path=Path(), voxels=voxels, affine=geometry["affine"], header=_restore_header(geometry))
        return permute_voxel_axes(voxels, self.find_axis_permutation(scan)), properties | self.get_properties(scan)

    def _is_reorientation_skipped(self, scan: Scan) -> bool:
        """Return whether nnU-Net's reorienting reader leaves `scan` in storage order, as it does with 2D files."""
        return self.reader == REORIENTING_READER and scan.header.dimensions == 2

    def _compute_spacing(self, scan: Scan, reoriented: Scan, permutation: np.ndarray) -> np.ndarray:
        """Return the (z, y, x) spacing of `reoriented`, which is `scan` after `permutation`, in the model's unit."""
        if self.reader == "NaturalImage2DIO":
            return np.array([SPACING_2D_SENTINEL, 1, 1])
        if self.trained_spacing is not None and scan.header.unit is None:
            return np.array(self.trained_spacing)

        spacing = reoriented.spacing
        if self.reader == _NIBABEL_REORIENTING_READER and (permutation != IDENTITY).any():
            # After reorienting, nibabel derives the spacing from the affine, in float32.
            matrix = _get_nibabel_affine(scan)[:3, :3] @ permutation
            spacing = np.linalg.norm(matrix, axis=0)[::-1].astype(np.float32).astype(float)

        is_2d = False
        if reference := self.reference_orientation:
            is_2d = reference.is_2d
        elif self.trained_spacing is not None:
            spacing = self._match_trained_unit(spacing, scan.header, min(self.trained_spacing))
            is_2d = max(self.trained_spacing) > (SPACING_2D_SENTINEL - 1) * min(self.trained_spacing)
        if is_2d and reoriented.orientation.slice_axis is not None:
            array_axis = 2 - reoriented.orientation.slice_axis
            if reoriented.shape[array_axis] == 1:
                spacing[array_axis] = SPACING_2D_SENTINEL * np.delete(spacing, array_axis).max()
        return spacing

    def _match_trained_unit(self, spacing_mm: np.ndarray, header: Header, min_trained_spacing: float) -> np.ndarray:
        """Return the spacing in mm or as the reader reports it, whichever is closer to the training spacing.

        nnU-Net's readers ignore most units, so a model that was trained in microns must be given microns.
        """
        candidates = [spacing_mm]
        if header.ending in ITK_IO_BY_ENDING or (header.ending in NIFTI_ENDINGS and self.reader.startswith("Nibabel")):
            candidates.append(spacing_mm / (header.unit or 1))
        if header.ending in TIFF_ENDINGS and self.reader == "Tiff3DIO" and not header.sidecar:
            candidates.append(np.ones(3))
        return min(candidates, key=lambda candidate: abs(np.log(candidate.min() / min_trained_spacing)))


def restore_axis_order(mask: np.ndarray, properties: dict[str, Any]) -> np.ndarray:
    """Convert a (Z, Y, X) `mask` from the reader's axis order to its scan's, as contiguous uint8 or uint16."""
    restored = permute_voxel_axes(mask[None], properties[GEOMETRY_KEY]["turn"].T)[0]
    return np.ascontiguousarray(restored, np.uint8 if mask.max() < 256 else np.uint16)


def write_mask(
    path: Path, mask: np.ndarray, properties: dict[str, Any], encode: Callable[[np.ndarray], np.ndarray] | None = None
) -> None:
    """Write `mask`, given in the reader's axis order, with its checksum and the geometry in `properties`.

    `encode` converts the labels to the values that are stored.
    """
    voxels = restore_axis_order(mask, properties)
    if encode:
        voxels = encode(voxels)
    geometry = properties[GEOMETRY_KEY]
    write_scan(
        path,
        voxels,
        geometry["affine"],
        _restore_header(geometry),
        checksum=compute_mask_checksum(voxels),
        source_id=properties.get(SOURCE_KEY, ""),
    )


def _get_nibabel_affine(scan: Scan) -> np.ndarray:
    """Return the affine that nibabel reports, in RAS."""
    return LPS_TO_RAS @ (scan.affine if scan.header.second_affine is None else scan.header.second_affine)


def _restore_header(geometry: Mapping[str, Any]) -> Header:
    fields = geometry["header"] | {"nifti": bytes(geometry["header"]["nifti"])}
    if fields.get("second_affine") is not None:  # a nested list, if it was stored as JSON
        fields["second_affine"] = np.asarray(fields["second_affine"])
    return Header(**fields)
