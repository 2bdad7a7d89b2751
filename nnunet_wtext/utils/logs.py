"""Route the records of the package's loggers. Each module logs to `logging.getLogger(__name__)`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PACKAGE_LOGGER = logging.getLogger("nnunet_wtext")


class _CallbackHandler(logging.Handler):
    def __init__(self, callback: Callable[[str], None]) -> None:
        super().__init__()
        self.callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        self.callback(record.getMessage())


@contextmanager
def redirect_logs(on_info: Callable[[str], None], on_warning: Callable[[str], None] | None = None) -> Iterator[None]:
    """Pass the package's messages to callbacks, in place of any other handler. An inner call overrides an outer one.

    Args:
        on_info: Receives each message of level INFO.
        on_warning: Receives each message of a higher level. Defaults to `on_info`.
    """
    info_handler = _CallbackHandler(on_info)
    info_handler.addFilter(lambda record: record.levelno < logging.WARNING)
    warning_handler = _CallbackHandler(on_warning or on_info)
    warning_handler.setLevel(logging.WARNING)
    handlers = PACKAGE_LOGGER.handlers
    level = PACKAGE_LOGGER.level
    propagate = PACKAGE_LOGGER.propagate
    PACKAGE_LOGGER.handlers = [info_handler, warning_handler]
    PACKAGE_LOGGER.setLevel(logging.INFO)
    PACKAGE_LOGGER.propagate = False
    try:
        yield
    finally:
        PACKAGE_LOGGER.handlers = handlers
        PACKAGE_LOGGER.setLevel(level)
        PACKAGE_LOGGER.propagate = propagate
