"""Pass a case to nnU-Net's preprocessor, validated, and read as the reader in the plans would read it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_wtext.datasets.cases import Case, read_images
from nnunet_wtext.datasets.dataset_json import get_declared_labels, get_num_channels
from nnunet_wtext.io.formats import READABLE_ENDINGS, WRITABLE_ENDINGS
from nnunet_wtext.io.masks import read_mask
from nnunet_wtext.io.write import write_scan
from nnunet_wtext.plans.plan import Plan


class _SingleCasePlansManager(PlansManager):
    """A plans manager that is its own image reader, and reads one case in any supported file format."""

    def __init__(self, plan: Plan, case: Case) -> None:
        super().__init__(plan.plans_manager.plans)
        self.case = case
        self.dataset_json = plan.description
        self.reader_geometry = plan.reader_geometry

    def image_reader_writer_class(self) -> "_SingleCasePlansManager":
        """Return `self`. The preprocessor calls this attribute to construct its reader."""
        return self

    def read_images(self, _image_files: object) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the image array and properties of the case. Also read its mask, which is aligned to the image."""
        scans = read_images(self.case, get_num_channels(self.dataset_json))
        if self.case.mask:
            self.mask = read_mask(self.case.mask, reference=scans[0], labels=get_declared_labels(self.dataset_json))
        return self.reader_geometry.convert_scans(scans)

    def read_seg(self, _mask_file: object) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the array and properties of the mask that `read_images` has read."""
        return self.reader_geometry.convert_scans([self.mask])


@contextmanager
def open_preprocessor_inputs(case: Case, plan: Plan) -> Iterator[tuple[list[str], str | None, PlansManager]]:
    """Yield the image files, the mask file and the plans manager for the preprocessor's `run_case`."""
    image_files = [str(path) for path in case.images]
    mask_file = str(case.mask) if case.mask else None
    if plan.reader_geometry.is_supported:
        yield image_files, mask_file, _SingleCasePlansManager(plan, case)
        return

    file_ending = plan.file_ending
    scans = read_images(case, plan.num_channels) if file_ending in READABLE_ENDINGS else []
    is_readable = all(scan.is_nnunet_readable and scan.path.name.endswith(file_ending) for scan in scans)
    if is_readable or file_ending not in WRITABLE_ENDINGS:
        yield image_files, mask_file, plan.plans_manager
        return

    # A third-party reader supports only its own file format, so convert the images to it.
    with tempfile.TemporaryDirectory() as temporary_directory:
        channels = [voxels for scan in scans for voxels in scan.voxels]
        image_files = [f"{temporary_directory}/case_{index:04d}{file_ending}" for index in range(len(channels))]
        for image_file, voxels in zip(image_files, channels, strict=True):
            write_scan(Path(image_file), voxels, scans[0].affine, scans[0].header, for_itk=True)
        yield image_files, mask_file, plan.plans_manager
