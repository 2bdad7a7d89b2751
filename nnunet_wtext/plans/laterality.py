"""Detect lateral labels: structures that differ only by their side of the body, which mirroring would confuse.

The detection uses shapes and intensities, and never the names of the labels.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import ndimage, signal
from scipy.spatial import cKDTree

_MAX_POINTS_PER_STRUCTURE = 1500
_MAX_VOLUME_RATIO = 3.0
_MAX_INTENSITY_DIFFERENCE = 1.0
"""In units of the sum of the two structures' standard deviations."""
_MAX_CONTACT_DIFFERENCE = 0.5
"""In the fraction of a structure's surface that touches other labels."""
_MAX_SHAPE_DISTANCE = 0.2
"""Mean distance from one structure to the mirror image of the other, in radii."""
_MAX_SHAPE_DISTANCE_IF_TOUCHING = 0.02
"""Stricter, because two parts of one organ touch and are roughly alike anyway."""
_MIN_TOUCHING_FRACTION = 0.04
_MIN_MIRROR_CORRELATION = 0.5
"""Between the image around a structure and its mirror image on the other side."""


class LabeledVolume(NamedTuple):
    """An image of shape (channels, *spatial), its mask of shape (*spatial), and their spacing in mm."""

    image: np.ndarray
    mask: np.ndarray
    spacing: np.ndarray


class _Structure(NamedTuple):
    """The statistics of one label in one volume."""

    bbox: tuple[slice, ...]
    num_voxels: int
    center: np.ndarray
    """In mm."""
    points: np.ndarray
    """A random sample of its voxels, (points, 3), in mm from the center."""
    radius: float
    """Root mean square distance from the center, in mm."""
    intensity_mean: np.ndarray
    intensity_std: np.ndarray
    contact_fractions: np.ndarray
    """The fraction of its surface that touches each label value."""


def find_lateral_labels(volumes: Iterable[LabeledVolume]) -> list[int]:
    """Return the labels that mirror another label in most volumes or, if none does, an unlabeled structure."""
    volumes = list(volumes)
    structures_per_volume = [_measure_structures(volume) for volume in volumes]
    paired_labels = _find_paired_labels(structures_per_volume)
    return paired_labels or _find_labels_with_unlabeled_counterpart(volumes, structures_per_volume)


def _find_paired_labels(structures_per_volume: list[dict[int, _Structure]]) -> list[int]:
    pair_counts: Counter[tuple[int, int]] = Counter()
    mirrored_counts: Counter[tuple[int, int]] = Counter()
    for structures in structures_per_volume:
        for first, second in itertools.combinations(structures, 2):
            pair_counts[first, second] += 1
            if _are_mirror_images(structures[first], structures[second], second_label=second):
                mirrored_counts[first, second] += 1
    majority_pairs = [pair for pair, count in pair_counts.items() if 2 * mirrored_counts[pair] > count]
    return sorted({label for pair in majority_pairs for label in pair})


def _find_labels_with_unlabeled_counterpart(
    volumes: list[LabeledVolume], structures_per_volume: list[dict[int, _Structure]]
) -> list[int]:
    """Return the labels that have a counterpart on a consistent side in two or more and 40% of their volumes."""
    label_counts: Counter[int] = Counter()
    side_counts: Counter[tuple[int, int, bool]] = Counter()
    for volume, structures in zip(volumes, structures_per_volume, strict=True):
        for label, structure in structures.items():
            label_counts[label] += 1
            for axis, is_in_upper_half in _find_unlabeled_counterparts(volume, label, structure):
                side_counts[label, axis, is_in_upper_half] += 1
    return sorted({label for (label, _, _), count in side_counts.items() if count >= max(2, 0.4 * label_counts[label])})


def _measure_structures(volume: LabeledVolume) -> dict[int, _Structure]:
    bboxes = ndimage.find_objects(volume.mask)
    return {
        label: _measure_structure(volume, label, bbox, max_label=len(bboxes))
        for label, bbox in enumerate(bboxes, start=1)
        if bbox
    }


def _measure_structure(volume: LabeledVolume, label: int, bbox: tuple[slice, ...], max_label: int) -> _Structure:
    padded_bbox = tuple(slice(max(0, side.start - 1), side.stop + 1) for side in bbox)
    cropped_mask = volume.mask[padded_bbox]
    inside = cropped_mask == label
    points = (np.argwhere(inside) + [side.start for side in padded_bbox]) * volume.spacing
    center = points.mean(0)
    intensities = volume.image[:, *padded_bbox][:, inside]
    outer_border = ndimage.binary_dilation(inside) & ~inside
    contact_counts = np.bincount(cropped_mask[outer_border], minlength=max_label + 1)
    sampled_indices = np.random.default_rng(0).permutation(len(points))[:_MAX_POINTS_PER_STRUCTURE]
    return _Structure(
        bbox=bbox,
        num_voxels=len(points),
        center=center,
        points=points[sampled_indices] - center,
        radius=float(np.sqrt(points.var(0).sum())) + 1e-6,
        intensity_mean=intensities.mean(1),
        intensity_std=intensities.std(1),
        contact_fractions=contact_counts / max(1, int(contact_counts.sum())),
    )


def _are_mirror_images(first: _Structure, second: _Structure, second_label: int) -> bool:
    """Return whether two structures lie apart, and have similar volumes, intensities, contacts and mirrored shapes."""
    if max(first.num_voxels, second.num_voxels) > _MAX_VOLUME_RATIO * min(first.num_voxels, second.num_voxels):
        return False
    intensity_tolerance = _MAX_INTENSITY_DIFFERENCE * (first.intensity_std + second.intensity_std) + 1e-6
    if (np.abs(first.intensity_mean - second.intensity_mean) > intensity_tolerance).any():
        return False
    if abs(first.contact_fractions[0] - second.contact_fractions[0]) > _MAX_CONTACT_DIFFERENCE:
        return False
    offset = second.center - first.center
    if np.linalg.norm(offset) < 0.5 * max(first.radius, second.radius):
        return False

    # The mirror plane is normal to the line between the centers, or to the grid axis nearest to that line.
    normals = (offset / np.linalg.norm(offset), np.eye(3)[np.abs(offset).argmax()])
    distance = min(_compute_point_distance(_reflect_points(first.points, normal), second.points) for normal in normals)
    # Two samples of the same shape are about one point spacing apart.
    point_spacings = [_compute_point_spacing(item.points) for item in (first, second) if item.num_voxels > 1]
    relative_distance = (distance - np.mean(point_spacings or [0])) / np.mean([first.radius, second.radius])
    if first.contact_fractions[second_label] > _MIN_TOUCHING_FRACTION:
        return bool(relative_distance < _MAX_SHAPE_DISTANCE_IF_TOUCHING)
    return bool(relative_distance < _MAX_SHAPE_DISTANCE)


def _reflect_points(points: np.ndarray, normal: np.ndarray) -> np.ndarray:
    return points - 2 * np.outer(points @ normal, normal)


def _compute_point_spacing(points: np.ndarray) -> float:
    """Return the mean distance from a point to the nearest other one."""
    distances, _ = cKDTree(points).query(points, [2])
    return distances.mean()


def _compute_point_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the root mean square nearest-neighbor distance of two point sets, averaged over both directions."""
    rms_distances = []
    for targets, queries in ((first, second), (second, first)):
        distances, _ = cKDTree(targets).query(queries)
        rms_distances.append(np.sqrt((distances**2).mean()))
    return float(np.mean(rms_distances))


def _find_unlabeled_counterparts(volume: LabeledVolume, label: int, structure: _Structure) -> list[tuple[int, bool]]:
    """Search the first channel for an unlabeled mirror image of `structure`, by template matching.

    Returns:
        For each axis with a match: the axis, and whether `structure` lies in the upper half of its indices.
    """
    image = volume.image[0]
    shape = np.array(volume.mask.shape)
    starts = np.array([side.start for side in structure.bbox])
    stops = np.array([side.stop for side in structure.bbox])
    margin = np.ceil(0.3 * structure.radius / volume.spacing).astype(int)
    template_starts = np.maximum(starts - margin, 0)
    template_stops = np.minimum(stops + margin, shape)
    template_box = tuple(map(slice, template_starts, template_stops))
    template = image[template_box]
    template_mask = volume.mask[template_box] == label
    center_index = structure.center / volume.spacing
    is_off_center = np.abs(center_index - (shape - 1) / 2) > 0.5 * (stops - starts)

    matches = []
    for axis in np.flatnonzero(is_off_center).tolist():
        search_margin = np.ceil(structure.radius / volume.spacing).astype(int)
        search_margin[axis] += shape[axis] // 10
        search_starts = np.maximum(template_starts - search_margin, 0)
        search_stops = np.minimum(template_stops + search_margin, shape)
        search_box = tuple(map(slice, search_starts, search_stops))
        mirrored_image = np.flip(image, axis)[search_box]
        mirrored_foreground = np.flip(volume.mask, axis)[search_box] > 0

        labeled_overlap = signal.correlate(mirrored_foreground.astype(float), template_mask.astype(float), "valid")
        is_unlabeled = labeled_overlap < 0.2 * structure.num_voxels
        # A match must stand out from its surroundings about as much as the structure itself does.
        reference_contrast = _compute_correlation_map(template, template_mask).item() + 1e-6
        has_contrast = _compute_correlation_map(mirrored_image, template_mask) / reference_contrast > 0.6
        correlation = _compute_correlation_map(mirrored_image, template)
        if (correlation[is_unlabeled & has_contrast] > _MIN_MIRROR_CORRELATION).any():
            matches.append((axis, bool(center_index[axis] > shape[axis] / 2)))
    return matches


def _compute_correlation_map(image: np.ndarray, template: np.ndarray) -> np.ndarray:
    """Return the Pearson correlation of `template` with `image` at each offset where it fits inside."""
    image = image.astype(float)
    template = template - np.mean(template, dtype=float)
    window = np.ones(template.shape)
    sums = signal.correlate(image, window, "valid")
    sums_of_squares = signal.correlate(image**2, window, "valid")
    squared_deviations = np.maximum(sums_of_squares - sums**2 / window.size, 1e-6 * window.size * image.var())
    norm = np.sqrt(squared_deviations * (template**2).sum())
    return signal.correlate(image, template, "valid") / (norm + 1e-12)
