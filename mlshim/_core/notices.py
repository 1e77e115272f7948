"""How mlshim tells the user something without raising. Nothing leaves here before its secrets are hidden."""

import contextlib
import os
import sys

_said: set[str] = set()


def warn(message: str) -> None:
    """Warn through the `mlshim` logger, or on stderr where the trainer's logging would not show it.

    Not `warnings.warn`: a trainer run with `-W error` would die of a notice.
    """
    import logging

    from mlshim._core import handlers

    logger = logging.getLogger("mlshim")
    file, line, function, _ = logger.findCaller()
    record = logger.makeRecord(
        logger.name, logging.WARNING, file, line, "mlshim: %s", (_clean(message),), None, function
    )
    with contextlib.suppress(Exception):  # A filter or a handler of the trainer's may raise.
        if logger.isEnabledFor(logging.WARNING) and logger.filter(record):
            logger.callHandlers(record)
            if handlers.shows(record):
                return
    try:
        sys.stderr.write(f"{record.getMessage()}\n")  # A notebook shows this, and not the descriptor.
        sys.stderr.flush()
    except Exception:
        say(f"{record.getMessage()}\n")


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warn(message)


def say(text: str, seconds: float | None = None) -> None:
    """Write to the process's stderr, past `sys.stderr`, which may be replaced, closed, or locked by a hung thread."""
    write(2, _clean(text).encode(errors="backslashreplace"), seconds)


def write(descriptor: int, data: bytes, seconds: float | None = None) -> bool:
    """False unless all was taken. `seconds` bounds each wait for a pipe that nobody reads."""
    try:
        while data and (seconds is None or _has_room(descriptor, seconds)):
            data = data[os.write(descriptor, data) :]
    except OSError:
        pass
    return not data


def _has_room(descriptor: int, seconds: float) -> bool:
    import select  # `import mlshim` is spared it.

    return bool(select.select([], [descriptor], [], seconds)[1])


def inform(message: str) -> None:
    """For what the user can do without, so the trainer's level decides."""
    import logging

    logging.getLogger("mlshim").info("mlshim: %s", _clean(message))


def _clean(text: str) -> str:
    from mlshim._core.secrets import redact  # `import mlshim` is spared its patterns.

    return redact(text)
