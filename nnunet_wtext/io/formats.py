"""The file endings and length units of the supported image formats."""

from pathlib import Path

NIFTI_ENDINGS = (".nii.gz", ".nii")
TIFF_ENDINGS = (".tif", ".tiff")
PICTURE_ENDINGS = (".png", ".bmp", ".jpg", ".jpeg")
ITK_IO_BY_ENDING = {
    **dict.fromkeys((".nrrd", ".nhdr"), "NrrdImageIO"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImageIO"),
    **dict.fromkeys((".gipl.gz", ".gipl"), "GiplImageIO"),
    **dict.fromkeys((".hdr.gz", ".hdr", ".nia"), "NiftiImageIO"),
    **dict.fromkeys((".mnc", ".mnc2"), "MINCImageIO"),
    **dict.fromkeys((".mrc", ".rec"), "MRCImageIO"),
    **dict.fromkeys((".h5", ".hdf5"), "HDF5ImageIO"),
    ".vtk": "VTKImageIO",
    ".lsm": "LSMImageIO",
    ".pic": "BioRadImageIO",
}
"""The formats that are read with SimpleITK, and the ImageIO class of each."""
READABLE_ENDINGS = (*NIFTI_ENDINGS, *ITK_IO_BY_ENDING, *TIFF_ENDINGS, *PICTURE_ENDINGS)
WRITABLE_ENDINGS = (*NIFTI_ENDINGS, ".nrrd", ".mha", ".gipl", *TIFF_ENDINGS, ".png", ".bmp")
SIDECAR_ENDINGS = (".raw.gz", ".raw", ".zraw", ".img.gz", ".img", "_properties.json", ".json", ".npz", ".pkl")
"""Files that belong to the scan with the same stem: detached voxel data, metadata and probabilities."""
COMMON_FORMAT_NAMES = "NIfTI, NRRD, MHA, TIFF or PNG"

_MASK_ENDING_OVERRIDES = {".nhdr": ".nrrd", ".mhd": ".mha", ".jpg": ".png", ".jpeg": ".png", ".gipl": ".nii.gz"}
_UNIT_NAMES_BY_MM = {
    1e-6: ("nm", "nanometer", "nanometre"),
    1e-3: ("um", "\u00b5m", "\u03bcm", "\\u00b5m", "micron", "micrometer", "micrometre"),
    1.0: ("mm", "millimeter", "millimetre"),
    10.0: ("cm", "centimeter", "centimetre"),
    1e3: ("m", "meter", "metre"),
}


def split_file_ending(path: Path) -> tuple[str, str]:
    """Return the stem and the lowercase file ending, such as ("a.b", ".nii.gz") for a.b.NII.GZ."""
    lowercase_name = path.name.lower()
    matches = (ending for ending in READABLE_ENDINGS + SIDECAR_ENDINGS if lowercase_name.endswith(ending))
    file_ending = next(matches, path.suffix.lower())
    return path.name[: len(path.name) - len(file_ending)], file_ending


def get_mask_file_ending(scan_ending: str) -> str:
    """Return the scan's file ending, or that of the closest format that stores a mask losslessly in one file."""
    if scan_ending in _MASK_ENDING_OVERRIDES:
        return _MASK_ENDING_OVERRIDES[scan_ending]
    return scan_ending if scan_ending in WRITABLE_ENDINGS else ".nii.gz"


def parse_length_unit(name: str) -> float | None:
    """Return the length in mm of the unit `name`, or None if it is not a length unit, such as "pixel"."""
    name = name.strip().lower()
    for unit_mm, names in _UNIT_NAMES_BY_MM.items():
        if name in names or name[:-1] in names[1:]:  # the second test accepts plurals
            return unit_mm
    return None


def get_unit_name(unit_mm: float) -> str:
    """Return the symbol of the unit that is `unit_mm` long, such as "um" for 1e-3."""
    return _UNIT_NAMES_BY_MM[unit_mm][0]
