"""Routing the package's log records to callbacks."""

import logging
from pathlib import Path

import pytest

from nnunet_wtext.errors import ValidationIssue, log_issues
from nnunet_wtext.utils.logs import PACKAGE_LOGGER, redirect_logs

logger = logging.getLogger("nnunet_wtext.example")


def get_logger_state():
    return list(PACKAGE_LOGGER.handlers), PACKAGE_LOGGER.level, PACKAGE_LOGGER.propagate


def test_messages_are_routed_by_level():
    infos = []
    warnings = []
    with redirect_logs(infos.append, warnings.append):
        logger.debug("hidden")
        logger.info("step %d", 1)
        logger.warning("slow")
    assert infos == ["step 1"]
    assert warnings == ["slow"]


def test_inner_redirect_overrides_outer():
    outer_messages = []
    inner_messages = []
    with redirect_logs(outer_messages.append):
        with redirect_logs(inner_messages.append):
            logger.info("inner")
        logger.warning("outer")
    assert inner_messages == ["inner"]
    assert outer_messages == ["outer"]


def test_logger_is_restored_after_exception():
    expected_state = get_logger_state()
    with pytest.raises(ValueError), redirect_logs(print):
        raise ValueError
    assert get_logger_state() == expected_state


def test_issues_are_logged_as_warnings():
    warnings = []
    with redirect_logs(print, warnings.append):
        log_issues([ValidationIssue(Path("100%s.nii"), "is empty", "remove it", fatal=False)])
    assert warnings == ["warning: 100%s.nii: is empty\n  fix: remove it"]
