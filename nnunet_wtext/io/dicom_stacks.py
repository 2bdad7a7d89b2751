"""Sort DICOM frames into stacks, each of which should be one scan, and set aside those that belong to none."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nnunet_wtext.io.dicom_frames import DamagedFileError, Frame
from nnunet_wtext.io.dicom_grid import GridError, fit_slice_grid, group_by_geometry, group_by_position, is_mosaic
from nnunet_wtext.io.dicom_pixels import iterate_planes

MIN_STACK_SLICES = 4
"""Beside volumes, a shorter series is a scout, a bolus tracker or a dose screen."""
_NON_IMAGE_MODALITIES = ("SR", "PR", "KO", "DOC", "SEG", "REG", "RTSTRUCT", "RTPLAN", "RTDOSE")
_MODALITIES_2D = ("CR", "DX", "MG", "RG", "PX", "IO", "XA", "RF", "US", "OP", "XC", "ES", "GM", "DMS")
"""Without positions, each file of such a series is an image of its own."""
_UID_PATTERN = re.compile(r"\d+(\.\d+){2,}")


class SkippedFrames(NamedTuple):
    """Frames that are not part of any scan."""

    frames: list[Frame]
    reason: str
    is_whole_series: bool = False


def _group_frames(frames: Iterable[Frame], key: Callable[[Frame], Hashable]) -> list[list[Frame]]:
    """Group `frames` by `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def assemble_stacks(frames: Sequence[Frame]) -> tuple[list[list[Frame]], list[SkippedFrames]]:
    """Return the stacks in `frames`, and the skipped frames. `fit_slice_grid` says whether a stack is a volume."""
    stacks = []
    skipped: list[SkippedFrames] = []
    for series_frames in _join_single_slices(_group_frames(frames, _get_series_key)):
        modality = series_frames[0].instance.modality
        if modality in _NON_IMAGE_MODALITIES:
            skipped.append(SkippedFrames(series_frames, f"{modality}, not a scan", is_whole_series=True))
        elif all(map(_is_localizer, series_frames)):
            skipped.append(SkippedFrames(series_frames, "a scout", is_whole_series=True))
        else:
            for stack in _split_by_geometry(series_frames, skipped):
                stacks += _split_repeated_positions(stack, skipped)
    return stacks, skipped


def get_secondary_reason(stack: Sequence[Frame]) -> str:
    """Return why `stack` is not a scan if there are volumes beside it, or "" if it is a volume itself."""
    is_secondary_capture = all("Secondary Capture" in frame.instance.sop_class for frame in stack)
    has_few_positions = len({frame.position for frame in stack}) < MIN_STACK_SLICES
    if (is_secondary_capture and has_few_positions) or all(map(_is_screen_capture, stack)):
        return "a screen capture"
    if len(stack) >= MIN_STACK_SLICES:
        return ""
    return "a mosaic" if is_mosaic(stack[0]) else f"only {len(stack)} slice(s)"


def _get_series_key(frame: Frame) -> Hashable:
    """Return the series UID with its patient and study, since de-identification may have made it a constant.

    If that has removed the UID, return the directory and the remaining tags.
    """
    instance = frame.instance
    has_uid = _UID_PATTERN.fullmatch(instance.patient.series_uid)
    if instance.modality in _MODALITIES_2D and not frame.position:
        return instance.path
    if has_uid:
        return instance.patient.series_uid, instance.patient.study_uid, instance.patient.patient_id
    return instance.path if instance.frame_count > 1 else (instance.path.parent, _get_identity(frame))


def _join_single_slices(all_series: list[list[Frame]]) -> list[list[Frame]]:
    """Join the one-slice series of a directory that form a grid: de-identification may give each file its own UID."""

    def get_key(frame: Frame) -> Hashable:
        instance = frame.instance
        return instance.path.parent, instance.patient.patient_id, instance.modality, instance.series_number

    joined = [frames for frames in all_series if len(frames) > 1]
    for frames in _group_frames((frames[0] for frames in all_series if len(frames) == 1), get_key):
        joined += [frames] if _is_volume(frames) else [[frame] for frame in frames]
    return joined


def _is_volume(frames: Sequence[Frame]) -> bool:
    try:
        return len(fit_slice_grid(frames).frames) >= MIN_STACK_SLICES
    except GridError:
        return False


def _get_identity(frame: Frame) -> Hashable:
    instance = frame.instance
    return (instance.patient, instance.modality, instance.series_number, instance.series_details)


def _is_localizer(frame: Frame) -> bool:
    return bool(re.search("LOCALIZER|SCOUT|SURVIEW", frame.image_type))


def _is_screen_capture(frame: Frame) -> bool:
    is_unpositioned = "Secondary Capture" in frame.instance.sop_class and not (frame.position and frame.orientation)
    return is_unpositioned or bool(re.search("SCREEN ?(SAVE|SHOT)", frame.image_type))


def _split_by_geometry(frames: list[Frame], skipped: list[SkippedFrames]) -> list[list[Frame]]:
    """Split a series into its stacks of one size and orientation, and append its stray frames to `skipped`."""
    for is_stray, reason in ((_is_localizer, "a scout"), (_is_screen_capture, "a screen capture")):
        strays = [frame for frame in frames if is_stray(frame)]
        if 0 < len(strays) < len(frames):
            skipped.append(SkippedFrames(strays, reason))
            frames = [frame for frame in frames if not is_stray(frame)]
    groups = group_by_geometry(frames)
    stacks = [group for group in groups if len(group) >= MIN_STACK_SLICES]
    strays = [frame for group in groups if len(group) < MIN_STACK_SLICES for frame in group]
    if len(strays) >= len(frames) / 2:
        return [frames]
    if strays:
        skipped.append(SkippedFrames(strays, "not a slice of the stack"))
    return stacks


def _split_repeated_positions(stack: list[Frame], skipped: list[SkippedFrames]) -> list[list[Frame]]:
    """Resolve frames at one position: split series that share a UID, and append exact copies to `skipped`.

    Multi-frame files or directories that each hold the whole volume become one stack each. Other repeats stay in
    `stack`.
    """
    if not _has_repeated_positions(stack):
        return [stack]
    unique_frames = _drop_copies(stack)
    if unique_frames is not None:
        kept = set(unique_frames)
        skipped.append(SkippedFrames([frame for frame in stack if frame not in kept], "a duplicate"))
        return [unique_frames]
    for key in (_get_identity, _get_multiframe_instance):
        parts = _group_frames(stack, key)
        are_volumes = all(len(group_by_position(part)) >= MIN_STACK_SLICES for part in parts)
        if len(parts) > 1 and are_volumes:
            return [result for part in parts for result in _split_repeated_positions(part, skipped)]
    parts = _group_frames(stack, lambda frame: frame.instance.path.parent)
    return parts if all(map(_is_volume, parts)) else [stack]


def _get_multiframe_instance(frame: Frame) -> Hashable:
    return frame.instance if frame.instance.frame_count > 1 else None


def _has_repeated_positions(stack: Sequence[Frame]) -> bool:
    if any(frame.instance.problem for frame in stack) or len(group_by_geometry(stack)) > 1:
        return False
    return len(group_by_position(stack)) < len(stack)


def _drop_copies(stack: Sequence[Frame]) -> list[Frame] | None:
    """Return the first frame at each position, or None unless all others there are copies of it."""
    groups = group_by_position(stack)
    pairs = [(group[0], frame) for group in groups for frame in group[1:]]
    if any(original.dimension_values != copy.dimension_values for original, copy in pairs):
        return None
    pairs_by_files = defaultdict(list)
    for original, copy in pairs:
        pairs_by_files[original.instance, copy.instance].append((original, copy))
    try:
        for file_pairs in pairs_by_files.values():
            originals, copies = zip(*file_pairs, strict=True)
            planes = zip(iterate_planes(originals), iterate_planes(copies), strict=True)
            if not all(np.array_equal(original, copy) for (_, original), (_, copy) in planes):
                return None
    except DamagedFileError:
        return None
    return [group[0] for group in groups]
