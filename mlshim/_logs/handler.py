"""The handlers that turn records into entries."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from mlshim._core import handlers
from mlshim._logs import delivery, entries, feedback, prebuilt, streams, target


class EntryHandler(handlers.Stored):
    def __init__(self, level: int | str = 0) -> None:
        super().__init__(level)
        delivery.outlets[id(self)] = self
        if files := prebuilt.shipped_files():
            weakref.finalize(self, prebuilt.keep_out(files, functools.partial(_stores, weakref.ref(self))))

    def add(self, line: bytes) -> None:
        raise NotImplementedError

    def emit(self, record: logging.LogRecord) -> None:
        if feedback.is_echo(record):
            return
        try:
            self.add(entries.from_record(record, self.formatter))
        except Exception:
            self.handleError(record)


def _stores(reference: Callable[[], EntryHandler | None], record: logging.LogRecord) -> bool:
    """Whether the trainer has put the handler in the record's way, with nothing that might turn it down."""
    handler = reference()
    if handler is None or handler.filters or record.levelno < handler.level or feedback.is_echo(record):
        return False
    return handler in handlers.on_way(record.name)


class StdoutHandler(EntryHandler):
    """One line of JSON a record, for the platform's agent to collect."""

    def __init__(self) -> None:
        super().__init__()
        self._labels = target.current().labels

    def add(self, line: bytes) -> None:
        assert self.lock is not None
        with self.lock:
            streams.show(line, self._labels)


class StackdriverHandler(EntryHandler):
    """Sends records to Cloud Logging, under this task's `ml_job` resource.

    A log call appends to a local journal and returns; a thread does the rest. While the service cannot be written to,
    records go to stdout and the job dir.

    `name` is the log's name, "python" by default. `project` defaults to the job's, then to the credentials' own.
    `credentials` default to the application default credentials. `labels` go on every entry.
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        project: str | None = None,
        credentials: Any | None = None,
        labels: Mapping[str, Any] | None = None,
        level: int | str = 0,
    ) -> None:
        if credentials is not None and not hasattr(credentials, "before_request"):
            raise TypeError(
                f"credentials must be a google-auth credentials object, not {type(credentials).__name__}: "
                "for a key file, set GOOGLE_APPLICATION_CREDENTIALS"
            )
        self._channel = delivery.channel(target.current(name, project, labels), credentials)
        super().__init__(level)

    def add(self, line: bytes) -> None:
        if not self._channel.started:  # The first entry after a fork.
            delivery.start(self._channel)
        self._channel.add(line)

    def flush(self) -> None:
        """Wait until the records so far are delivered or diverted. Gives up after 7 seconds without progress."""
        # dictConfig flushes old handlers while it holds logging's lock, without which the shipper cannot work.
        if not handlers.is_configuring():
            delivery.flush(self._channel)

    def close(self) -> None:
        """Flush. Delivery of anything still waiting goes on until the process ends."""
        self.flush()
        super().close()
