"""The cases in a directory that nnU-Net or the plugin has preprocessed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from nnunet_wtext.errors import DataError, ValidationIssue, WtextError
from nnunet_wtext.integration import compat
from nnunet_wtext.io.content_hash import compute_voxel_hash


class PreprocessedCase(NamedTuple):
    """The location of a preprocessed case."""

    directory: Path
    name: str


def list_case_names(directory: Path) -> list[str]:
    """Return the sorted names of the preprocessed cases in `directory`, which need not exist."""
    arrays = [*directory.glob("[!.]*.b2nd"), *directory.glob("[!.]*.npz")]
    return sorted(path.stem for path in arrays if not path.name.endswith("_seg.b2nd"))


@contextmanager
def report_damaged_case(directory: Path, name: str) -> Iterator[None]:
    """Turn a failure to read a preprocessed case into an error that names it."""
    try:
        yield
    except WtextError:
        raise
    except Exception as error:
        raise make_damaged_case_error(directory, name, error) from error


def hash_preprocessed_case(directory: Path, name: str) -> str:
    """Return the content hash of the preprocessed image of a case."""
    with report_damaged_case(directory, name):
        voxels = compat.open_arrays(directory, name)[0][:]
        return compute_voxel_hash(voxels, voxels.shape)


def make_damaged_case_error(directory: Path, name: str, cause: Exception) -> DataError:
    """Return the error for an unreadable case, with the fix for whichever program preprocessed it."""
    is_plugin_cache = (directory / "state" / "index").is_file()
    if is_plugin_cache:
        fix = f"delete {name}.b2nd and start again with --c"
    else:
        fix = "run nnUNetv2_preprocess again, then train with --c"
    return DataError(ValidationIssue(directory / f"{name}.b2nd", f"case '{name}' is damaged ({cause!r})", fix))
