"""Find the axis order in which a model's training scans were stored. An array without geometry is given the same."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from nnunet_wtext.io.geometry import IDENTITY, find_permutation_to_orientation, get_direction_matrix
from nnunet_wtext.io.itk import read_itk_header
from nnunet_wtext.io.reader_geometry import GEOMETRY_KEY, ReaderGeometry
from nnunet_wtext.io.scan import Scan

MAX_VALIDATION_MASKS = 9


def get_case_permutation(properties: Mapping[str, Any]) -> np.ndarray:
    """Return the axis permutation that the reader applied to the preprocessed case with these nnU-Net `properties`."""
    if GEOMETRY_KEY in properties:
        return np.asarray(properties[GEOMETRY_KEY]["turn"])
    if code := properties.get("sitk_stuff", {}).get("original_orientation"):
        return find_permutation_to_orientation(get_direction_matrix(code), "RAS")
    if "reoriented_affine" in properties.get("nibabel_stuff", {}):
        code = "".join(nibabel.aff2axcodes(np.asarray(properties["nibabel_stuff"]["original_affine"])))
        return find_permutation_to_orientation(get_direction_matrix(code), "RAS")
    return IDENTITY


def read_validation_permutations(model_directory: Path, geometry: ReaderGeometry, file_ending: str) -> list[np.ndarray]:
    """Return the reader's axis permutation for some of the model's validation masks, from their headers."""
    if geometry.orientation_code is None:
        return []
    permutations = []
    for path in sorted(model_directory.glob(f"fold_*/validation/[!.]*{file_ending}"))[:MAX_VALIDATION_MASKS]:
        try:
            header = read_itk_header(path)
        except RuntimeError:  # a damaged validation mask must not prevent predictions
            continue
        if header.GetDimension() == 3:
            affine = np.eye(4)
            affine[:3, :3] = np.reshape(header.GetDirection(), (3, 3)) * header.GetSpacing()
            voxels = np.broadcast_to(0, (1, *header.GetSize()[::-1]))
            permutations.append(geometry.find_axis_permutation(Scan(path, voxels, affine)))
    return permutations


def find_most_common_permutation(permutations: Iterable[np.ndarray]) -> list[list[int]]:
    """Return the most frequent of `permutations` as nested lists, or [] if there are none."""
    counts = Counter(tuple(permutation.astype(int).ravel().tolist()) for permutation in permutations)
    return np.reshape(counts.most_common(1)[0][0], (3, 3)).tolist() if counts else []


def get_storage_direction(geometry: ReaderGeometry, permutation: list[list[int]]) -> np.ndarray:
    """Return the direction of a scan to which the reader applies `permutation`. An empty one is the identity."""
    if reference := geometry.reference_orientation:
        reader_direction = reference.direction
    else:
        reader_direction = get_direction_matrix(geometry.orientation_code or "LPS")
    return reader_direction @ np.transpose(permutation or IDENTITY)
