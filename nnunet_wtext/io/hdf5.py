"""Read the HDF5 files that papers on semi-supervised segmentation share: the arrays `image` and `label`."""

from pathlib import Path
from typing import Self

import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue
from nnunet_wtext.io.formats import split_file_ending
from nnunet_wtext.io.scan import Header, Scan, check_voxel_count

HDF5_ENDINGS = (".h5", ".hdf5")
IMAGE_KEY = "image"
LABEL_KEY = "label"


class Hdf5Array(Path):
    """The path of an HDF5 file, with the key of one of its arrays and the spacing that the file does not store."""

    key: str = IMAGE_KEY
    spacing: tuple[float, ...] = ()
    """In mm, in the order of the array's axes. A single value applies to all axes."""

    @classmethod
    def from_file(cls, path: Path, key: str, spacing: tuple[float, ...]) -> Self:
        """Return the array `key` of the file at `path`."""
        array = cls(path)
        array.key = key
        array.spacing = spacing
        return array


def list_hdf5_keys(path: Path) -> list[str]:
    """Return the top-level keys of an HDF5 file. Raises `DataError` if it is damaged."""
    import h5py

    try:
        with h5py.File(path, "r") as file:
            return list(file)
    except OSError as error:
        raise DataError(ValidationIssue(path, f"cannot be read ({error})", "copy or download it again")) from error


def has_image_array(path: Path) -> bool:
    """Return whether `path` is an HDF5 file with the array `image`. ITK's HDF5 files have none."""
    return split_file_ending(path)[1] in HDF5_ENDINGS and IMAGE_KEY in list_hdf5_keys(path)


def read_hdf5(path: Path, *, is_mask: bool = False) -> Scan:
    """Read a (z, y, x) or (y, x) array: that of an `Hdf5Array`, else `label` if `is_mask`, else `image`."""
    import h5py

    if not isinstance(path, Hdf5Array):
        path = Hdf5Array.from_file(path, LABEL_KEY if is_mask else IMAGE_KEY, spacing=())
    with h5py.File(path, "r") as file:
        array = file[path.key]
        if array.ndim not in (2, 3):
            problem = f"has the array `{path.key}` of shape {array.shape}"
            raise DataError(ValidationIssue(path, problem, "store one channel, with 2 or 3 axes"))
        check_voxel_count(path, array.shape)
        voxels = array[()]
    if len(path.spacing) not in (0, 1, voxels.ndim):
        problem = f"has {voxels.ndim} axes, but --spacing has {len(path.spacing)} values"
        raise DataError(ValidationIssue(path, problem, "pass one value, or one for each axis"))

    spacing = np.ones(3)
    spacing[-voxels.ndim :] = path.spacing or 1.0
    header = Header(
        dimensions=voxels.ndim,
        unit=1.0 if path.spacing else None,
        placed=False,
        spacing=tuple(spacing[::-1].tolist()),
    )
    return Scan(path, voxels.reshape(1, -1, *voxels.shape[-2:]), np.diag([*spacing[::-1], 1.0]), header)
