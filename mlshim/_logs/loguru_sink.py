"""Stores what loguru writes to the console, which passes `logging` by, at each record's own level."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Callable
from typing import Any

from mlshim._logs import entries, feedback, muted
from mlshim._logs.handler import EntryHandler

MODULE = "loguru._simple_sinks"
# loguru's default format, all of which an entry has fields for.
_LAYOUT = re.compile(r"\A[\d-]{10} [\d:.]{12}(?: [\d:+-]{6})? \| \w+ *\| \S+:\d+ - ")


def write(outlet: EntryHandler, mutes: bool, original: Callable[..., None], sink: Any, message: Any) -> None:
    """Stands in for `StreamSink.write`. `mutes` is as for `Copier`."""
    is_own = sink._stream is sys.__stderr__ or sink._stream is sys.__stdout__
    stored = (is_own or sink._stream in (sys.stderr, sys.stdout)) and _store(outlet, message)
    if stored and mutes and is_own:
        muted.tell(outlet, str(message))
    else:
        original(sink, message)


def _store(outlet: EntryHandler, message: Any) -> bool:
    try:
        text = _LAYOUT.sub("", entries.without_colours(str(message))).removesuffix("\n")
        theirs = message.record
        level, file = theirs["level"].no, theirs["file"].path
        record = logging.LogRecord(theirs["name"], level, file, theirs["line"], text, None, None, theirs["function"])
        record.created, record.thread = theirs["time"].timestamp(), theirs["thread"].id
        vars(record)["json_fields"] = theirs["extra"]
        if feedback.is_echo(record):
            return False
        outlet.add(entries.of_text(record, text, hides=True))  # A patcher or a format may have masked a value.
    except Exception:
        return False
    return True
