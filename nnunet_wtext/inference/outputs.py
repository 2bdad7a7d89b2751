"""Write predictions to an output directory.

Without `overwrite`, a prediction replaces only unmodified files that wtext wrote for the same scan.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_wtext.errors import DataError, ValidationIssue, WriteError
from nnunet_wtext.inference.masks import WRITTEN_BY_MARKER
from nnunet_wtext.integration import compat
from nnunet_wtext.io.formats import WRITABLE_ENDINGS, split_file_ending
from nnunet_wtext.io.mask_source import SOURCE_KEY, has_same_voxels, is_same_source
from nnunet_wtext.io.read import read_mask_source, read_scan
from nnunet_wtext.io.scan import CHECKSUM_KEY
from nnunet_wtext.io.write import compute_mask_checksum
from nnunet_wtext.utils import files

logger = logging.getLogger(__name__)

REPLACED_DIRECTORY = ".replaced"
"""Beside the masks. It keeps the mask of a scan whose file has since been replaced or edited."""
_OVERWRITE_FIX = "move it, choose another output, or add --overwrite"
_MARKER_BYTES = WRITTEN_BY_MARKER["written_by"].encode()


def _is_unmodified_prediction(path: Path) -> bool:
    """Return whether the checksum in the header of the mask at `path` matches its voxels."""
    try:
        scan = read_scan(path, palette_indices=True)
    except DataError:
        return False
    return scan.metadata.get(CHECKSUM_KEY) == compute_mask_checksum(scan.voxels)


def _are_masks_equal(first_path: Path, second_path: Path) -> bool:
    try:
        first = read_scan(first_path)
        second = read_scan(second_path)
    except DataError:
        return False
    return np.array_equal(first.voxels, second.voxels) and np.allclose(first.affine, second.affine, atol=1e-3)


def _get_stale_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.stale")


def _verify_mask(path: Path) -> None:
    """Read back a mask that one of nnU-Net's writers wrote. Unlike `write_scan`, they may ignore a failed write."""
    if split_file_ending(path)[1] in WRITABLE_ENDINGS and read_mask_source(path) is None:
        try:
            read_scan(path)
        except DataError as error:
            raise OSError("the file is incomplete") from error


@dataclass
class CaseOutput:
    """The output files of one case: its mask, and the sidecar files that hold its probabilities."""

    mask_path: Path
    overwrite: bool
    source_id: str
    """Of the case's scan. It has only the location hash until `claim_files` is called."""
    stale_source_id: str = ""
    """Of the mask that was marked stale."""

    @property
    def sidecar_paths(self) -> list[Path]:
        """The .npz file, followed by the properties file in each of nnU-Net's formats."""
        stem = split_file_ending(self.mask_path)[0]
        return [self.mask_path.with_name(stem + suffix) for suffix in (".npz", *compat.PROPERTIES_SUFFIXES)]

    def mark_stale(self) -> None:
        """Rename the scan's earlier prediction to *.stale, so that no tool reads it as the current result."""
        if not self._find_masks_of_other_scans():
            self._rename_to_stale()

    def claim_files(self, properties: dict[str, Any]) -> None:
        """Raise `DataError` if the case's name belongs to another scan than the one with these nnU-Net `properties`."""
        self.source_id = properties.get(SOURCE_KEY, self.source_id)
        other_masks = self._find_masks_of_other_scans()
        if other_masks and not self.overwrite:
            problem = "is the mask of another scan, so no mask of this name was written"
            raise DataError(ValidationIssue(other_masks[0], problem, _OVERWRITE_FIX))
        if other_masks in ([], [self.mask_path]):  # the sidecar files are shared by masks of all formats
            self._rename_to_stale()

    def write_files(self, save: Callable[[Path, str], Path]) -> Path:
        """Write and verify the files in a temporary directory, move them into place, and return the mask's path.

        `save(stem, file_ending)` writes the files and returns the path of the mask. If it fails, an earlier
        prediction for the same voxels is restored.
        """
        stem = split_file_ending(self.mask_path)[0]
        paths = (*self.sidecar_paths, self.mask_path)
        try:
            with (
                files.create_temporary_directory(self.mask_path.parent) as temporary_directory,
                files.report_write_errors(self.mask_path),
            ):
                new_mask_path = save(temporary_directory / stem, self.mask_path.name.removeprefix(stem))
                for path in temporary_directory.iterdir():
                    files.flush_to_disk(path)
                _verify_mask(new_mask_path)
                for source, destination in self._plan_moves(new_mask_path).items():
                    source.replace(destination)
        except WriteError:
            if has_same_voxels(self.stale_source_id, self.source_id):
                for path in self._list_stale_originals(paths):
                    _get_stale_path(path).replace(path)
            raise
        self._archive_stale_mask()
        for path in paths:
            _get_stale_path(path).unlink(missing_ok=True)
        return self.mask_path

    def _archive_stale_mask(self) -> None:
        """Keep the stale mask if its scan had other voxels: it may be another patient's, and no longer exist."""
        content_hash = self.stale_source_id.partition("-")[2]
        if self.overwrite or not content_hash or has_same_voxels(self.stale_source_id, self.source_id):
            return
        destination = self.mask_path.parent / REPLACED_DIRECTORY / content_hash / self.mask_path.name
        with files.report_write_errors(destination):
            destination.parent.mkdir(parents=True, exist_ok=True)
            _get_stale_path(self.mask_path).replace(destination)
        logger.warning("The scan of %s has changed. Its earlier mask is now %s", self.mask_path, destination)

    def _find_masks_of_other_scans(self) -> list[Path]:
        """Return the masks of this name, in any format, whose header names another source scan."""
        stem = split_file_ending(self.mask_path)[0]
        paths = {self.mask_path, *(self.mask_path.with_name(stem + ending) for ending in WRITABLE_ENDINGS)}
        source_ids = {path: read_mask_source(path) for path in sorted(paths) if path.is_file()}
        return [path for path, other in source_ids.items() if other and not is_same_source(other, self.source_id)]

    def _rename_to_stale(self) -> None:
        properties_paths = [path for path in self.sidecar_paths[1:] if path.is_file()]
        outdated_paths = []
        if self.mask_path.is_file() and _is_unmodified_prediction(self.mask_path):
            self.stale_source_id = read_mask_source(self.mask_path) or ""
            outdated_paths.append(self.mask_path)
        if properties_paths and all(_MARKER_BYTES in path.read_bytes() for path in properties_paths):
            outdated_paths += self.sidecar_paths
        for path in outdated_paths:
            if path.is_file():
                path.replace(_get_stale_path(path))

    def _plan_moves(self, new_mask_path: Path) -> dict[Path, Path]:
        """Return the destination of each file to install. Raises `DataError` if one may not be replaced."""
        moves = {}
        for destination in (*self.sidecar_paths, self.mask_path):
            source = new_mask_path.with_name(destination.name)
            if source.exists():
                moves[source] = destination
        if not self.overwrite:
            if self.mask_path.is_file() and _are_masks_equal(self.mask_path, new_mask_path):
                del moves[new_mask_path]
            if conflicts := [path for path in moves.values() if path.exists()]:
                problem = "was not written by wtext, or has been changed since, so it was not replaced"
                raise DataError(*[ValidationIssue(path, problem, _OVERWRITE_FIX) for path in conflicts])
        if self.sidecar_paths[0] not in moves.values():
            moves |= {_get_stale_path(path): path for path in self._find_restorable_sidecars(new_mask_path)}
        return moves

    def _find_restorable_sidecars(self, new_mask_path: Path) -> list[Path]:
        """Return the sidecar paths whose stale files are still valid, because the scan and its mask are unchanged."""
        candidates = self._list_stale_originals(self.sidecar_paths)
        stale_mask_path = _get_stale_path(self.mask_path)
        is_scan_changed = self.stale_source_id and not has_same_voxels(self.stale_source_id, self.source_id)
        if not candidates or is_scan_changed or not stale_mask_path.is_file():
            return []
        # The stale mask is readable only under its original file ending.
        previous_mask_path = stale_mask_path.replace(new_mask_path.with_name(f"previous-{self.mask_path.name}"))
        return candidates if _are_masks_equal(previous_mask_path, new_mask_path) else []

    @staticmethod
    def _list_stale_originals(paths: Iterable[Path]) -> list[Path]:
        """Return those of `paths` that exist only as a stale file."""
        return [path for path in paths if _get_stale_path(path).is_file() and not path.exists()]


def write_ensembling_json(path: Path, content: dict[str, Any], overwrite: bool) -> list[ValidationIssue]:
    """Write the plans.json or dataset.json that `nnUNetv2_ensemble` reads. Return a warning if `path` is kept."""
    if overwrite or not path.exists() or b'"written_by": "%s"' % _MARKER_BYTES in path.read_bytes():
        files.write_json(path, content | WRITTEN_BY_MARKER)
        return []
    fix = f"nnUNetv2_ensemble needs the model's {path.name} there: {_OVERWRITE_FIX}"
    return [ValidationIssue(path, "was not written by wtext, so it was kept", fix, fatal=False)]
