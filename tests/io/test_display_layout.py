"""Pictures and TIFF files are read as a viewer displays them: every page, in the stated orientation."""

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from nnunet_wtext.errors import DataError
from nnunet_wtext.io.pictures import ORIENTATION_TAG
from nnunet_wtext.io.read import read_scan

VOLUME = np.random.default_rng(0).integers(0, 255, (6, 8, 10), np.uint8)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("file_ending", [".jpg", ".png", ".tif"])
def test_orientation_tag_is_applied_as_pillow_applies_it(tmp_path, file_ending, orientation):
    path = tmp_path / f"scan{file_ending}"
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    Image.fromarray(np.moveaxis(VOLUME[:3], 0, -1)).save(path, exif=exif)
    with Image.open(path) as picture:
        expected = np.array(ImageOps.exif_transpose(picture))
    scan = read_scan(path)
    assert expected.shape[:2] == ((10, 8) if orientation >= 5 else (8, 10))
    np.testing.assert_array_equal(np.moveaxis(scan.voxels[:, 0], 0, -1), expected)
    assert scan.is_nnunet_readable == (orientation == 1)


def test_transposed_tiff_swaps_its_spacing(tmp_path):
    tags = [(ORIENTATION_TAG, "H", 1, 6, True)]
    tifffile.imwrite(tmp_path / "a.tif", VOLUME[0], resolution=(10, 5), resolutionunit="CENTIMETER", extratags=tags)
    np.testing.assert_allclose(read_scan(tmp_path / "a.tif").spacing[1:], [1, 2])


@pytest.mark.parametrize("chunk_sizes", [(1, 1, 1, 1, 1, 1), (2, 2, 2), (5, 1)])
@pytest.mark.parametrize("metadata", [{}, None])
def test_appended_pages_form_one_stack_in_file_order(tmp_path, chunk_sizes, metadata):
    for index, chunk in enumerate(np.split(VOLUME, np.cumsum(chunk_sizes)[:-1])):
        compression = "zlib" if index % 2 else None  # tifffile groups pages into series by their compression too
        tifffile.imwrite(tmp_path / "a.tif", chunk.squeeze(), append=True, metadata=metadata, compression=compression)
    scan = read_scan(tmp_path / "a.tif")
    np.testing.assert_array_equal(scan.voxels, VOLUME[None])
    assert not scan.is_nnunet_readable


@pytest.mark.parametrize("planar_configuration, sample_axis", [("contig", -1), ("separate", 0)])
def test_appended_color_pages_keep_their_channels(tmp_path, planar_configuration, sample_axis):
    expected = np.stack([VOLUME, VOLUME // 2, VOLUME // 3])
    for index in range(len(VOLUME)):
        page = np.moveaxis(expected[:, index], 0, sample_axis)
        tifffile.imwrite(tmp_path / "a.tif", page, append=True, photometric="rgb", planarconfig=planar_configuration)
    np.testing.assert_array_equal(read_scan(tmp_path / "a.tif").voxels, expected)


def test_thumbnail_is_not_a_slice_and_a_page_of_another_size_is_refused(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, VOLUME[0])
    tifffile.imwrite(path, VOLUME[0, :3, :3], append=True, subfiletype=1)
    np.testing.assert_array_equal(read_scan(path).voxels, VOLUME[None, :1])
    tifffile.imwrite(path, VOLUME[1, :7], append=True)
    with pytest.raises(DataError, match="2 pages"):
        read_scan(path)


def test_animated_png_is_refused(tmp_path):
    first_frame, *other_frames = map(Image.fromarray, VOLUME)
    first_frame.save(tmp_path / "a.png", save_all=True, append_images=other_frames)
    with pytest.raises(DataError, match="animated"):
        read_scan(tmp_path / "a.png")
