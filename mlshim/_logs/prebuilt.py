"""A prebuilt image puts a file handler on the root logger, and the platform ships that file to Cloud Logging.

So a record must go to that file or to mlshim's journal, and not to both.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

from mlshim._core import handlers


def shipped_files() -> list[logging.Handler]:
    path = os.environ.get("LOG_FILE_TO_WRITE")
    return [
        each for each in logging.root.handlers if path and getattr(each, "baseFilename", "") == os.path.abspath(path)
    ]


def gets(files: list[logging.Handler], record: logging.LogRecord) -> bool:
    return any(record.levelno >= each.level and each in handlers.on_way(record.name) for each in files)


def keep_out(files: list[logging.Handler], is_stored: Callable[[logging.LogRecord], bool]) -> Callable[[], None]:
    """By a filter, after the image's own, which saves a traceback for the job's error message. Returns the undoing."""

    def passes(record: logging.LogRecord) -> bool:
        return not is_stored(record)

    def undo() -> None:
        for each in files:
            each.removeFilter(passes)

    for each in files:
        each.addFilter(passes)
    return undo
