"""A system call that fails in any command ends it with a message, not a traceback."""

import errno
import sys

import pytest

from nnunet_wtext.cli.main import main


def test_os_error_names_file_and_cause(monkeypatch):
    def check_dataset(id_or_name):
        raise OSError(errno.ENOSPC, "No space left on device", "plans.json")

    monkeypatch.setattr("nnunet_wtext.preprocessing.checks.check_dataset", check_dataset)
    monkeypatch.setattr("sys.argv", ["wtext", "check", "1"])
    monkeypatch.setattr("sys.excepthook", sys.excepthook)  # restores it after typer has replaced it
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")
    with pytest.raises(SystemExit, match=r"error: plans\.json: No space left on device"):
        main()
