"""The plugin's image I/O as reader-writer classes, which nnU-Net looks up by the name in the plans."""

import copyreg
from abc import ABCMeta
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO, SimpleITKIOWithReorient

from nnunet_wtext.datasets.cases import Case, read_images
from nnunet_wtext.io.formats import READABLE_ENDINGS
from nnunet_wtext.io.masks import read_mask
from nnunet_wtext.io.reader_geometry import GEOMETRY_KEY, ReaderGeometry, write_mask


class _ReaderMeta(ABCMeta):
    """Makes the generated classes picklable by name: nnU-Net sends the class itself to its workers."""


class _ReaderWriter(BaseReaderWriter, metaclass=_ReaderMeta):
    supported_file_endings = READABLE_ENDINGS
    geometry: ReaderGeometry

    def read_images(self, image_fnames: Sequence[str]) -> tuple[np.ndarray, dict[str, Any]]:
        """Read the channels of one case as a (channels, *spatial) array and nnU-Net's properties."""
        case = Case(name="", images=tuple(map(Path, image_fnames)))
        return self.geometry.convert_scans(read_images(case, num_channels=None))

    def read_seg(self, seg_fname: str) -> tuple[np.ndarray, dict[str, Any]]:
        """Read a mask as a (1, *spatial) array and nnU-Net's properties."""
        return self.geometry.convert_scans([read_mask(Path(seg_fname))])

    def write_seg(self, seg: np.ndarray, output_fname: str, properties: dict[str, Any]) -> None:
        """Write a mask with the geometry of the scan that `properties` describe."""
        if GEOMETRY_KEY in properties:
            write_mask(Path(output_fname), seg, properties)
        else:  # the case was preprocessed by one of nnU-Net's readers
            is_reoriented = "original_orientation" in properties["sitk_stuff"]
            writer = SimpleITKIOWithReorient() if is_reoriented else SimpleITKIO()
            writer.write_seg(seg, output_fname, properties)


@cache
def get_reader_class(name: str) -> type:
    """Return the reader-writer class for `name`, which encodes the target orientation."""
    return _ReaderMeta(name, (_ReaderWriter,), {"geometry": ReaderGeometry(name)})


copyreg.pickle(_ReaderMeta, lambda cls: (get_reader_class, (cls.__name__,)))  # type: ignore[arg-type, return-value]
