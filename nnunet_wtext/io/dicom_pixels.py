"""Decode the pixels of DICOM frames, and apply each frame's rescale."""

import locale
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import SimpleITK as sitk

from nnunet_wtext.io.dicom_frames import DamagedFileError, Frame, Instance, read_dataset

if TYPE_CHECKING:
    from pydicom import Dataset

_PIXEL_KEYWORDS = (
    *("SamplesPerPixel", "PhotometricInterpretation", "PlanarConfiguration", "NumberOfFrames", "Rows", "Columns"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation"),
    *("PixelData", "FloatPixelData", "DoubleFloatPixelData"),
    *(
        f"{prefix}{color}PaletteColorLookupTable{suffix}"
        for prefix, suffix in (("", "Descriptor"), ("", "Data"), ("Segmented", "Data"))
        for color in ("Red", "Green", "Blue")
    ),
)

_PROCESS_LOCALE = locale.setlocale(locale.LC_ALL)
"""GDCM leaves the locale at C, under which text files default to ASCII. Threads rule out saving it per call."""


class UndecodableFileError(DamagedFileError):
    """The pixels of `instance` cannot be decoded. The message gives the reason."""

    def __init__(self, instance: Instance, reason: str) -> None:
        super().__init__(reason)
        self.instance = instance


def read_voxels(frames: Sequence[Frame]) -> np.ndarray:
    """Return the rescaled `frames` as (channels, z, y, x): int16 if that is exact, and otherwise float32."""
    voxels = np.empty(0, np.int16)
    for index, plane in iterate_planes(frames):
        if not voxels.size:
            voxels = np.zeros((len(plane), len(frames), *plane.shape[1:]), np.int16)
        if len(plane) != len(voxels):
            raise UndecodableFileError(frames[index].instance, "differs from the others in its number of channels")
        if voxels.dtype == np.int16 and not _fits_int16(plane):
            voxels = voxels.astype(np.float32)
        voxels[:, index] = plane
    return voxels


def iterate_planes(frames: Sequence[Frame]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each frame's index in `frames`, and its rescaled (channels, y, x) pixels. Each file is decoded once."""
    indices_by_instance = defaultdict(list)
    for index, frame in enumerate(frames):
        indices_by_instance[frame.instance].append(index)
    for instance, indices in indices_by_instance.items():
        stored = _decode_instance(instance)
        for index in indices:
            frame = frames[index]
            yield index, _rescale(np.moveaxis(stored[frame.frame_index], -1, 0), frame.slope, frame.intercept)


def _rescale(plane: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    if slope == 1 and intercept == 0:
        return plane
    if slope == 1 and intercept.is_integer() and abs(intercept) < 2**16 and plane.itemsize <= 2:  # as in most CT
        return np.add(plane, int(intercept), dtype=np.int32)
    return plane.astype(np.float64) * slope + intercept


def _fits_int16(plane: np.ndarray) -> bool:
    is_in_range = plane.min() >= -(2**15) and plane.max() < 2**15
    return bool(is_in_range and (plane.dtype.kind in "iu" or np.array_equal(plane, np.rint(plane))))


def _decode_instance(instance: Instance) -> np.ndarray:
    """Return the stored values as (frames, y, x, channels)."""
    from pydicom import uid

    reason = "is truncated or damaged"
    try:
        dataset = read_dataset(instance.path, _PIXEL_KEYWORDS)
        if "TransferSyntaxUID" not in dataset.file_meta:  # a file without a meta header
            is_implicit = dataset.original_encoding[0]
            syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
            dataset.file_meta.TransferSyntaxUID = syntax
        syntax = dataset.file_meta.TransferSyntaxUID
        if syntax.is_compressed:
            reason = f"is damaged, or has a compression that cannot be decoded ({syntax.name})"
        return _decode_dataset(dataset).reshape(instance.frame_count, *instance.shape, -1)
    except Exception:  # the libraries raise many types, and their messages have the path, which may name a patient
        raise UndecodableFileError(instance, reason) from None


def _decode_dataset(dataset: "Dataset") -> np.ndarray:
    from pydicom import pixels, uid

    syntax = dataset.file_meta.TransferSyntaxUID
    needs_conversion = dataset.PhotometricInterpretation not in ("MONOCHROME2", "RGB")
    if syntax.is_compressed or needs_conversion:
        try:
            return _decode_with_gdcm(dataset)
        except RuntimeError:  # GDCM rejects some valid RLE segments. pydicom's decoder is much slower.
            if syntax != uid.RLELossless or needs_conversion:
                raise
    return pixels.pixel_array(dataset, allow_excess_frames=False)


def _decode_with_gdcm(dataset: "Dataset") -> np.ndarray:
    """Decompress `dataset`, invert MONOCHROME1, and convert palettes and YBR to RGB, with SimpleITK's GDCM.

    GDCM gets a copy with the pixel tags alone, since it would apply the first frame's rescale to every frame.
    """
    from pydicom import uid
    from pydicom.pixels.utils import get_expected_length

    is_native = not dataset.file_meta.TransferSyntaxUID.is_compressed
    if len(dataset.PixelData) < (get_expected_length(dataset) if is_native else 1):  # GDCM would pad it with zeros
        raise DamagedFileError
    dataset.decode()  # a file whose encoding contradicts its transfer syntax can be saved only after that
    dataset.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    dataset.SOPInstanceUID = uid.PYDICOM_IMPLEMENTATION_UID
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "pixels.dcm")
        dataset.save_as(path, enforce_file_format=True)
        try:
            return sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))
        finally:
            locale.setlocale(locale.LC_ALL, _PROCESS_LOCALE)
