"""File locks. tests/gpu/test_clusters.py covers file systems without `flock`."""

import pytest

from nnunet_wtext.errors import WtextError
from nnunet_wtext.utils.locks import acquire_lock


def test_held_lock_times_out_with_holder_and_path(tmp_path):
    path = tmp_path / ".lock"
    with (
        acquire_lock(path),
        pytest.raises(WtextError, match=r"Another run holds .*\.lock"),
        acquire_lock(path, timeout=0, holder="Another run"),
    ):
        pass


def test_lock_is_released_after_exception(tmp_path):
    path = tmp_path / ".lock"
    with pytest.raises(ValueError), acquire_lock(path):
        raise ValueError
    with acquire_lock(path, timeout=0):
        pass
