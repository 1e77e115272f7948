"""Makes the one line that stands for a record everywhere: a LogEntry in the REST API's JSON, and a newline.

Every log call pays for this, so the line is put together as text, and its slow-changing parts are cached.
"""

from __future__ import annotations

import functools
import itertools
import json
import logging
import os
import time
from collections.abc import Mapping
from json.encoder import encode_basestring as _quote
from typing import Any

from mlshim import lifecycle
from mlshim.findings import Finding, as_dict, as_text
from mlshim.logs._values import MOST_BYTES, Cleaner, clean_text, cut, describe

_BLANK = vars(logging.LogRecord("", 0, "", 0, "", None, None))
_STANDARD = frozenset([*_BLANK, "message", "asctime"])
_SEVERITIES = ((50, "CRITICAL"), (40, "ERROR"), (30, "WARNING"), (20, "INFO"))
_PLAIN = logging.Formatter()
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _reset() -> None:
    global _process_id, _numbers
    # Counted, since the service orders entries of one timestamp by insertId.
    _process_id, _numbers = os.urandom(6).hex(), itertools.count()


_process_id = ""
_numbers = itertools.count()
_reset()
lifecycle.after_fork(_reset)


@functools.lru_cache(maxsize=4)
def _second(whole: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(whole))


@functools.lru_cache(maxsize=1024)
def _origin(level: int, file: object, line: object, function: object, logger: object) -> str:
    severity = next((name for least, name in _SEVERITIES if level >= least), "DEBUG")
    location = {
        "file": clean_text(str(file), 1024),
        "line": str(line if isinstance(line, int) else 0),
        "function": clean_text(str(function), 256),
    }
    name = _quote(clean_text(str(logger), 256))
    return f'"severity":"{severity}","sourceLocation":{_encode(location)},"jsonPayload":{{"logger":{name},'


def _line(created: float, origin: str, message: str, fields: Mapping[Any, Any] | None) -> bytes:
    whole = int(created)
    head = (
        f'{{"timestamp":"{_second(whole)}.{int((created - whole) * 1e6):06d}Z",'
        f'"insertId":"{_process_id}-{next(_numbers):09x}",{origin}"message":'
    )
    cleaned = Cleaner().fields(fields) if fields else {}
    message = clean_text(message)  # After the fields, which may name a secret that it holds.
    for taken in ("message", "logger"):
        if taken in cleaned:
            cleaned[f"{taken}_"] = cleaned.pop(taken)
    line = _join(head, message, cleaned)
    return line if len(line) <= MOST_BYTES else _shrink(head, message, cleaned)


def _join(head: str, message: str, fields: dict[str, Any]) -> bytes:
    rest = f",{_encode(fields)[1:]}" if fields else "}"
    return f"{head}{_quote(message)}{rest}}}\n".encode()


def _shrink(head: str, message: str, fields: dict[str, Any]) -> bytes:
    """Cut the longest parts until the entry fits, so that short fields survive a huge neighbour."""
    texts = {key: value if isinstance(value, str) else _encode(value) for key, value in fields.items()}
    most = MOST_BYTES
    while most > 200:
        most = most * 3 // 4
        shorter = {key: fields[key] if len(text) <= most else cut(text, most) for key, text in texts.items()}
        line = _join(head, cut(message, most), shorter)
        if len(line) <= MOST_BYTES:
            return line
    return _join(head, cut(message, MOST_BYTES // 8), {"...": f"[{len(fields)} fields cut by mlshim]"})


def _text(record: logging.LogRecord, formatter: logging.Formatter | None) -> str:
    try:
        if formatter is None and not (record.exc_info or record.exc_text or record.stack_info):
            return record.getMessage()
        return (formatter or _PLAIN).format(record)
    except Exception as exc:  # A slip in a format string is no reason to lose what it was about to say.
        values = record.args if isinstance(record.args, tuple) else (record.args,)
        text = (
            f"{describe(record.msg)} [arguments: {', '.join(map(describe, values))}] "
            f"[mlshim could not format this record: {type(exc).__name__}: {describe(exc)}]"
        )
        return f"{text}\n{_PLAIN.formatException(record.exc_info)}" if record.exc_info else text


def _extras(record: logging.LogRecord) -> dict[str, Any]:
    fields = {key: value for key, value in vars(record).items() if key not in _STANDARD and str(key)[:1] != "_"}
    if isinstance(fields.get("json_fields"), Mapping):  # How Google's own handlers take fields.
        fields.update(fields.pop("json_fields"))
    return fields


def from_record(record: logging.LogRecord, formatter: logging.Formatter | None) -> bytes:
    fields = _extras(record) if len(record.__dict__) > len(_BLANK) else None
    origin = _origin(record.levelno or 0, record.pathname, record.lineno, record.funcName, record.name)
    return _line(record.created, origin, _text(record, formatter), fields)


def own(severity: str, message: str, fields: Mapping[str, Any] | None = None) -> bytes:
    """An entry in mlshim's own name."""
    origin = f'"severity":{_quote(severity.upper())},"jsonPayload":{{"logger":"mlshim",'
    return _line(time.time(), origin, message, fields)


def verdict(finding: Finding) -> bytes:
    return own("ERROR", f"mlshim: {as_text([finding])}", {"finding": as_dict(finding)})
