"""Reading text files, atomic writes and the removal of stale temporary files."""

import os
import subprocess
import sys
import time

import pandas as pd
import pytest

from nnunet_wtext.errors import DataError, WtextError
from nnunet_wtext.utils import files


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_json_round_trips_and_creates_its_directory(tmp_path):
    path = tmp_path / "new" / "a.json"
    files.write_json(path, {"name": "Zoë", "values": [1, 2.5, None]})
    assert files.read_json(path) == {"name": "Zoë", "values": [1, 2.5, None]}
    assert list_names(path.parent) == ["a.json"]


def test_invalid_json_is_reported_with_line_and_column(tmp_path):
    (tmp_path / "a.json").write_text('{\n"a": }')
    with pytest.raises(DataError, match="line 2, column 6"):
        files.read_json(tmp_path / "a.json")


def test_interrupted_write_keeps_previous_content(tmp_path):
    path = tmp_path / "a.nii.gz"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), files.write_atomically(path) as temporary_path:
        assert temporary_path.name.endswith(".nii.gz")
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list_names(tmp_path) == ["a.nii.gz"]


def test_write_error_names_the_destination(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(WtextError, match=r"Cannot write .*a\.txt"):
        files.write_text(tmp_path / "file" / "a.txt", "text")


def test_temporary_directory_of_running_process_survives_other_writes(tmp_path):
    with files.create_temporary_directory(tmp_path) as directory:
        (directory / "part").touch()
        files.write_text(tmp_path / "a.txt", "text")
        assert (directory / "part").exists()
    assert list_names(tmp_path) == ["a.txt"]


@pytest.mark.skipif(os.name != "posix", reason="PIDs are checked only on POSIX")
def test_temporary_file_of_dead_process_is_removed(tmp_path):
    script = """
import os, pathlib, sys
from nnunet_wtext.utils import files
with files.write_atomically(pathlib.Path(sys.argv[1])) as temporary_path:
    temporary_path.touch()
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "partial.txt"], check=True)
    assert len(list_names(tmp_path)) == 1
    files.write_text(tmp_path / "a.txt", "text")
    assert list_names(tmp_path) == ["a.txt"]


def test_temporary_file_of_other_host_is_removed_only_after_timeout(tmp_path):
    recent_path = tmp_path / ".draft-otherhost-1-recent"
    stale_path = tmp_path / ".draft-otherhost-1-stale"
    recent_path.touch()
    stale_path.touch()
    stale_time = time.time() - 2 * files.STALE_TIMEOUT_SECONDS
    os.utime(stale_path, (stale_time, stale_time))
    files.write_text(tmp_path / "a.txt", "text")
    assert list_names(tmp_path) == [recent_path.name, "a.txt"]


def test_csv_escapes_formulas_but_not_negative_numbers(tmp_path):
    files.write_csv(tmp_path / "a.csv", pd.DataFrame({"@name": ["=1+1", "plain"], "value": [-1, 2]}))
    assert (tmp_path / "a.csv").read_text() == "'@name,value\n'=1+1,-1\nplain,2\n"


@pytest.mark.parametrize("version", [3, "2", None])
def test_newer_or_non_integer_format_version_is_rejected(tmp_path, version):
    files.check_format_version(tmp_path, 2, max_version=2)
    with pytest.raises(DataError, match="formats up to 2"):
        files.check_format_version(tmp_path, version, max_version=2)
