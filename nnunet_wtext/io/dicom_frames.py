"""Parse the header of a DICOM file into frames, each with its position, orientation and rescale.

Single-frame, enhanced and legacy multi-frame files differ only in where they store these values.
"""

import math
import re
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnunet_wtext.io.dicom_patients import PatientTags

if TYPE_CHECKING:
    from pydicom import Dataset

Numbers = tuple[float, ...]

DIMENSION_KEYWORDS = {
    "echoes": ("EchoTime", "EffectiveEchoTime"),
    "diffusion weightings": ("DiffusionBValue",),
    "time frames": (
        *("TemporalPositionIndex", "TemporalPositionIdentifier"),
        *("TriggerTime", "NominalCardiacTriggerDelayTime"),
    ),
}
"""The tags in which frames at one position may differ, by the name of that dimension."""
_SPACING_KEYWORDS = ("ImagerPixelSpacing", "PixelSpacing", "NominalScannedPixelSpacing")
"""In ITK's order of precedence, so that a mask drawn in an ITK-based viewer has the scan's grid."""
_FUNCTIONAL_GROUP_KEYWORDS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PlanePositionVolumeSequence"),
    *("PlaneOrientationVolumeSequence", "PixelMeasuresSequence", "PixelValueTransformationSequence"),
    *("FrameContentSequence", "MREchoSequence", "MRDiffusionSequence", "CardiacSynchronizationSequence"),
    *("MRImageFrameTypeSequence", "CTImageFrameTypeSequence", "FramePixelDataPropertiesSequence"),
)
_HEADER_KEYWORDS = (
    *("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID"),
    *("SeriesNumber", "SeriesDescription", "SeriesDate", "SeriesTime", "Modality", "ImageType"),
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "Rows", "Columns", "NumberOfFrames"),
    *("ImagePositionPatient", "ImageOrientationPatient", "SpacingBetweenSlices", "SliceThickness"),
    *("RescaleSlope", "RescaleIntercept", "FrameTime", "FrameTimeVector", "NumberOfTimeSlots", "SliceLocationVector"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "DetectorInformationSequence"),
    *("SequenceOfUltrasoundRegions", "BitsAllocated", *_SPACING_KEYWORDS),
    *(keyword for keywords in DIMENSION_KEYWORDS.values() for keyword in keywords),
)
_MAX_FRAMES = 2**20
_REGION_FORMAT_2D = 1
_REGION_UNIT_CM = 3
AXIAL_ORIENTATION = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)


@dataclass(frozen=True, eq=False)
class Instance:
    """The header values that all frames of one DICOM file share."""

    path: Path
    patient: PatientTags = field(default_factory=PatientTags)
    uid: str = ""
    sop_class: str = ""
    """The name of the SOP class, such as "CT Image Storage"."""
    modality: str = ""
    series_number: str = "0"
    series_details: tuple[str, ...] = ()
    """The tags that tell series apart if their UIDs do not."""
    shape: tuple[int, int] = (0, 0)
    """(rows, columns)."""
    frame_count: int = 1
    problem: str = ""
    """Why the file cannot be part of a volume, worded to follow "the DICOM series"."""


class Frame(NamedTuple):
    """One 2D image in a DICOM file. Lengths are in mm, and a tuple is empty if the header lacks its tag."""

    instance: Instance
    frame_index: int = 0
    position: Numbers = ()
    """The center of the first pixel, in LPS."""
    orientation: Numbers = ()
    """The direction of increasing column index, followed by that of increasing row index."""
    pixel_spacing: Numbers = ()
    """Between rows, and between columns."""
    slice_spacing: float = 0.0
    """As the header states it, or 0. It applies only where positions do not give it."""
    slope: float = 1.0
    intercept: float = 0.0
    image_type: str = ""
    dimension_values: tuple[Numbers, ...] = ()
    """One entry for each of `DIMENSION_KEYWORDS`."""


class DamagedFileError(ValueError):
    """A file has no valid DICOM header, or that of an image without its size."""


def read_frames(path: Path) -> list[Frame]:
    """Return the frames of `path` in storage order, or none for a file without an image, such as a report."""
    try:
        return _parse_frames(path, read_dataset(path, _HEADER_KEYWORDS))
    except Exception:  # pydicom raises many types on malformed bytes
        raise DamagedFileError from None


def read_dataset(path: Path, keywords: tuple[str, ...]) -> "Dataset":
    """Read only the tags `keywords` from `path`, which need not have a preamble or a meta header."""
    import pydicom

    # Its warnings quote header values, which may identify a patient. `catch_warnings` is not thread-safe.
    warnings.filterwarnings("ignore", module="pydicom")
    stop_before_pixels = "PixelData" not in keywords
    return pydicom.dcmread(path, stop_before_pixels=stop_before_pixels, force=True, specific_tags=list(keywords))


def _parse_frames(path: Path, dataset: "Dataset") -> list[Frame]:
    undecoded_id = _get_undecoded_text(dataset, "PatientID")
    undecoded_name = _get_undecoded_text(dataset, "PatientName")
    values = _get_values(dataset)
    sop_class = values.get("SOPClassUID") or dataset.file_meta.MediaStorageSOPClassUID
    if "BitsAllocated" not in values and "Image Storage" not in sop_class.name:
        return []

    def get_text(keyword: str) -> str:
        return str(values.get(keyword, "")).strip(" \0")

    instance = Instance(
        path=path,
        patient=PatientTags(
            patient_id=undecoded_id,
            name=get_text("PatientName"),
            undecoded_name=undecoded_name,
            birth_date=get_text("PatientBirthDate"),
            sex=get_text("PatientSex"),
            study_uid=get_text("StudyInstanceUID"),
            series_uid=get_text("SeriesInstanceUID"),
        ),
        uid=get_text("SOPInstanceUID"),
        sop_class=sop_class.name,
        modality=get_text("Modality"),
        series_number=re.sub(r"\D", "", get_text("SeriesNumber")) or "0",
        series_details=tuple(map(get_text, ("FrameOfReferenceUID", "SeriesDescription", "SeriesDate", "SeriesTime"))),
        shape=(int(values["Rows"]), int(values["Columns"])),
        frame_count=int(values.get("NumberOfFrames") or 1),
    )
    if not 0 < instance.frame_count <= _MAX_FRAMES:
        raise DamagedFileError
    for detector in values.get("DetectorInformationSequence", [])[:1]:  # where nuclear medicine stores its geometry
        values = _get_values(detector) | values
    for group in values.get("SharedFunctionalGroupsSequence", []):
        values |= _flatten_functional_group(group)
    if instance.frame_count > 1 and not _has_frame_positions(values):
        return _stack_legacy_frames(instance, values)
    frame_values = [_flatten_functional_group(group) for group in values.get("PerFrameFunctionalGroupsSequence", [])]
    frame_values = frame_values or [{}]
    return [_make_frame(instance, index, values | frame_values[index]) for index in range(instance.frame_count)]


def _get_undecoded_text(dataset: "Dataset", keyword: str) -> str:
    """Return the bytes of a tag as UTF-8 with surrogate escapes. Call it before anything decodes the tag."""
    element = dataset.get_item(keyword)
    content = element.value if element is not None and element.value else b""
    return content.decode(errors="surrogateescape").strip(" \0")


def _get_values(dataset: "Dataset") -> dict[str, Any]:
    """Return the non-empty values of the public tags, by keyword."""
    elements = (dataset[tag] for tag in list(dataset.keys()) if not tag.is_private)
    return {element.keyword: element.value for element in elements if not element.is_empty}


def _flatten_functional_group(group: "Dataset") -> dict[str, Any]:
    """Return the values in the sequences of a functional group. Some scanners put the geometry in the group itself."""
    values = {}
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient"):
        if group.get(keyword):
            values[keyword] = group.get(keyword)
    for keyword in _FUNCTIONAL_GROUP_KEYWORDS:
        if group.get(keyword):
            values |= _get_values(group.get(keyword)[0])
    return values


def _has_frame_positions(values: dict[str, Any]) -> bool:
    """Return whether functional groups give the position of each frame."""
    keywords = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
    groups = [values[keyword][0] for keyword in keywords if keyword in values]
    return "PerFrameFunctionalGroupsSequence" in values and any(
        _flatten_functional_group(group).keys() & {"ImagePositionPatient", "ImagePositionVolume"} for group in groups
    )


def _get_numbers(values: dict[str, Any], *keywords: str, count: int | None = None) -> Numbers:
    """Return the numbers of the first of `keywords` that has only finite numbers, and `count` of them if given."""
    for keyword in keywords:
        if keyword not in values:
            continue
        value = values[keyword]
        try:
            numbers = (float(value),) if isinstance(value, int | float | str) else tuple(map(float, value))
        except ValueError:
            continue
        if count in (None, len(numbers)) and all(map(math.isfinite, numbers)):
            return numbers
    return ()


def _make_frame(instance: Instance, frame_index: int, values: dict[str, Any]) -> Frame:
    slice_spacings = (*_get_numbers(values, "SpacingBetweenSlices"), *_get_numbers(values, "SliceThickness"))
    orientation = _get_numbers(values, "ImageOrientationPatient", "ImageOrientationVolume", count=6)
    image_type = values.get("FrameType") or values.get("ImageType", "")
    return Frame(
        instance=instance,
        frame_index=frame_index,
        position=_get_numbers(values, "ImagePositionPatient", "ImagePositionVolume", count=3),
        orientation=orientation if any(orientation[:3]) and any(orientation[3:]) else (),
        pixel_spacing=_get_pixel_spacing(values),
        slice_spacing=next(filter(None, slice_spacings), 0.0),
        slope=float(values.get("RescaleSlope") or 1),
        intercept=float(values.get("RescaleIntercept") or 0),
        image_type=(image_type if isinstance(image_type, str) else "\\".join(image_type)).upper(),
        dimension_values=tuple(_get_numbers(values, *keywords) for keywords in DIMENSION_KEYWORDS.values()),
    )


def _get_pixel_spacing(values: dict[str, Any]) -> Numbers:
    """Return the stated pixel spacing. That of an ultrasound image is in its largest 2D region, in cm."""
    regions = [
        region
        for region in values.get("SequenceOfUltrasoundRegions", [])
        if region.get("PhysicalUnitsXDirection") == region.get("PhysicalUnitsYDirection") == _REGION_UNIT_CM
        and region.get("RegionSpatialFormat", _REGION_FORMAT_2D) == _REGION_FORMAT_2D
    ]
    spacings = [_get_numbers(values, keyword, count=2) for keyword in _SPACING_KEYWORDS]
    if "ImagePositionPatient" in values:  # a reconstructed slice, to which the detector's spacing does not apply
        spacings.insert(0, _get_numbers(values, "PixelSpacing", count=2))
    if regions:
        region = max(regions, key=_compute_region_area)
        spacings.insert(0, (10 * abs(region.get("PhysicalDeltaY") or 0), 10 * abs(region.get("PhysicalDeltaX") or 0)))
    return next((spacing for spacing in spacings if spacing and min(spacing) > 0), ())


def _compute_region_area(region: "Dataset") -> int:
    width = region.get("RegionLocationMaxX1", 0) - region.get("RegionLocationMinX0", 0)
    height = region.get("RegionLocationMaxY1", 0) - region.get("RegionLocationMinY0", 0)
    return int(width * height)


def _stack_legacy_frames(instance: Instance, values: dict[str, Any]) -> list[Frame]:
    """Return the frames of a multi-frame file that states one position at most, offset along the slice normal."""
    first = _make_frame(instance, 0, values)
    locations = _get_numbers(values, "SliceLocationVector", count=instance.frame_count)
    has_frame_times = any(_get_numbers(values, "FrameTime", "FrameTimeVector"))
    is_reconstruction = instance.modality in ("CT", "MR", "PT") and first.slice_spacing
    problem = ""
    if (has_frame_times and not is_reconstruction) or (values.get("NumberOfTimeSlots") or 1) > 1:
        problem = f"is a time series of {instance.frame_count} frames"
    elif instance.modality == "NM" and "RECON" not in first.image_type:
        problem = f"holds {instance.frame_count} projections, not reconstructed slices"
    elif not (locations or first.slice_spacing):
        problem = f"states neither positions nor a slice spacing for its {instance.frame_count} frames"
    if problem:
        instance = replace(instance, problem=problem)
        return [_make_frame(instance, index, values) for index in range(instance.frame_count)]

    locations = locations or tuple(index * first.slice_spacing for index in range(instance.frame_count))
    offsets = np.subtract(locations, locations[0])
    orientation = first.orientation or AXIAL_ORIENTATION
    positions = np.add(first.position or (0, 0, 0), np.outer(offsets, np.cross(orientation[:3], orientation[3:])))
    groups = values.get("PerFrameFunctionalGroupsSequence")
    frames = []
    for index, position in enumerate(positions.tolist()):
        frame = _make_frame(instance, index, values | _flatten_functional_group(groups[index])) if groups else first
        frames.append(frame._replace(frame_index=index, position=tuple(position), orientation=orientation))
    return frames
