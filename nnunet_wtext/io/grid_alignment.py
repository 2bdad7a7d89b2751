"""Align a mask or an additional channel with a scan's voxel grid, without interpolation."""

from dataclasses import replace

import numpy as np

from nnunet_wtext.io.geometry import IDENTITY, MAX_ROUNDING_SHEAR, compute_shear, find_nearest_permutation
from nnunet_wtext.io.scan import Scan


class GridMismatchError(ValueError):
    """Two grids cannot be aligned without resampling. The message says how they differ."""


def align_to_reference_grid(scan: Scan, reference: Scan) -> Scan:
    """Permute the axes of `scan`, and pad or crop zeros, so that it has the grid of `reference`.

    The grids may match by ITK's affines or by nibabel's, since a program that saves a mask keeps only the affine
    that it reads. `is_nnunet_readable` stays true only if the ITK grids match without padding or cropping.
    """
    shape_mismatch = f"has {scan.shape[::-1]} voxels where {reference.path.name} has {reference.shape[::-1]}"
    if not (scan.header.placed and reference.header.placed) or _lacks_pixel_spacing(scan, reference):
        if scan.shape != reference.shape:
            raise GridMismatchError(shape_mismatch)
        return replace(scan, affine=reference.affine, header=reference.header)

    is_2d = 2 in (scan.header.dimensions, reference.header.dimensions)
    pairs = {"itk": (scan, reference), "nibabel": (_use_nibabel_affine(scan), _use_nibabel_affine(reference))}
    exact_affine = pairs["nibabel"][1].affine
    if compute_shear(exact_affine[:3, :3]) > MAX_ROUNDING_SHEAR:
        # ITK reads a series with a gantry tilt as an orthogonal grid, with the table's step as its slice spacing.
        affine = reference.affine.copy()
        affine[:3, :3] = reference.direction * np.linalg.norm(exact_affine[:3, :3], axis=0)
        pairs["itk series"] = (scan, replace(reference, affine=affine))
    for allow_reorientation in (False, True):  # an exact match in storage order takes precedence
        for library, (moving, fixed) in pairs.items():
            permutation = IDENTITY
            if allow_reorientation:
                permutation = find_nearest_permutation(moving.direction, fixed.direction)
            moving = moving.permute_axes(permutation)
            offset = _find_voxel_offset(moving, fixed, is_2d)
            if offset is None:
                continue
            if not offset.any() and moving.shape == fixed.shape:
                voxels = moving.voxels
                is_nnunet_readable = scan.is_nnunet_readable and library == "itk"
            elif allow_reorientation and _are_boxes_nested(offset, moving.shape, fixed.shape):
                voxels = _pad_or_crop(moving.voxels, offset, reference)
                is_nnunet_readable = False
            else:
                continue
            return replace(
                scan,
                voxels=voxels,
                affine=reference.affine,
                header=reference.header,
                is_nnunet_readable=is_nnunet_readable,
            )

    if scan.shape != reference.shape:
        raise GridMismatchError(f"{shape_mismatch}, and is not a part of that grid")
    distance = np.linalg.norm((scan.affine - reference.affine) @ reference.corners, axis=0).max()
    raise GridMismatchError(f"is offset by up to {distance:.2f} mm from the grid of {reference.path.name}")


def _lacks_pixel_spacing(scan: Scan, reference: Scan) -> bool:
    """Return whether `scan` has the 1 mm that ITK gives an ultrasound image, and `reference` is such an image."""
    is_unpositioned = np.allclose(reference.direction, IDENTITY) and not reference.affine[:3, 3].any()
    is_dicom_image = reference.header.ending == ".dcm" and reference.shape[0] == 1
    return is_dicom_image and is_unpositioned and np.allclose(scan.affine, np.eye(4))


def _use_nibabel_affine(scan: Scan) -> Scan:
    return scan if scan.header.second_affine is None else replace(scan, affine=scan.header.second_affine)


def _find_voxel_offset(scan: Scan, reference: Scan, is_2d: bool) -> np.ndarray | None:
    """Return the (z, y, x) index in `reference` of the first voxel of `scan`, or None if any voxel is off that grid."""
    corners_in_reference = np.linalg.solve(reference.affine, scan.affine @ scan.corners)
    corner_offsets = (corners_in_reference - scan.corners)[:3][::-1]
    if is_2d:  # a 2D file stores no through-plane position
        corner_offsets[np.array(reference.shape) == 1] = 0
    offset = np.rint(corner_offsets.mean(1)).astype(int)
    # In voxels. A header's rounding error accumulates along an axis, so the tolerance grows with the size.
    tolerance = min(0.25, 0.05 + 5e-4 * max(reference.shape))
    return offset if np.abs(corner_offsets - offset[:, None]).max() <= tolerance else None


def _are_boxes_nested(offset: np.ndarray, shape: tuple[int, ...], reference_shape: tuple[int, ...]) -> bool:
    """Return whether one box contains the other along each axis. Merely shifted boxes indicate a wrong header."""
    end_margin = np.array(reference_shape) - offset - shape
    return bool((offset * end_margin >= 0).all())


def _pad_or_crop(voxels: np.ndarray, offset: np.ndarray, reference: Scan) -> np.ndarray:
    """Copy (C, z, y, x) `voxels` to `offset` in an array of the reference's shape. Only zeros may be cropped."""
    start = np.maximum(offset, 0)
    stop = np.minimum(offset + voxels.shape[1:], reference.shape)
    cropped = voxels[:, *map(slice, start - offset, stop - offset)]
    outside_count = np.count_nonzero(voxels) - np.count_nonzero(cropped)
    if outside_count:
        raise GridMismatchError(f"has {outside_count} non-zero voxel(s) outside the grid of {reference.path.name}")
    padded = np.zeros((len(voxels), *reference.shape), voxels.dtype)
    padded[:, *map(slice, start, stop)] = cropped
    return padded
