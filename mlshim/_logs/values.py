"""Turns anything a trainer may log into JSON that the service accepts, with no secrets in it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from mlshim._core.secrets import HIDDEN, is_secret_field, redact
from mlshim._core.text import encodable

# An entry may weigh 256 KiB, labels included.
MOST_BYTES = 220_000
_MOST_DEPTH = 8
# The service stores protocol buffers, where a number in a list weighs far more than its JSON does.
_MOST_ITEMS = 2_000
_EXACT = 2**53  # Numbers are stored as doubles.


def cut(text: str, most: int) -> str:
    """At most about `most` characters. Both ends stay, since a traceback's point is in its last line."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]}[... {len(text) - 2 * half} characters cut by mlshim ...]{text[len(text) - half :]}"


def clean_text(text: str, most: int = MOST_BYTES) -> str:
    """Redacted, cut, and free of the lone surrogates that an undecodable file name leaves in a string."""
    text = redact(text)
    if len(text) > most:
        text = cut(text, most)
    return encodable(text)


def clean_field(name: str, text: str) -> str:
    return HIDDEN if is_secret_field(name, text) else clean_text(text)


def describe(value: object) -> str:
    for show in (str, repr):
        try:
            return show(value)
        except Exception:
            continue
    return f"<unprintable {type(value).__name__}>"


class Cleaner:
    """Cleans the fields of one entry, which share an allowance of items."""

    def __init__(self) -> None:
        self._left = _MOST_ITEMS

    def fields(self, fields: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
        cleaned: dict[str, Any] = {}
        for key, value in fields.items():
            # One long list must not cost the fields beside it.
            if self._left <= 0 and (depth or len(cleaned) >= _MOST_ITEMS):
                cleaned["..."] = f"[{len(fields) - len(cleaned)} items cut by mlshim]"
                break
            name = clean_text(describe(key), 256)
            cleaned[name] = HIDDEN if is_secret_field(name, value) else self._value(value, depth + 1)
        return cleaned

    def _value(self, value: Any, depth: int) -> Any:
        self._left -= 1
        try:
            return self._convert(value, depth)
        except Exception:  # Any of the object's own methods may raise.
            return clean_text(describe(value))

    def _convert(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return clean_text(value)
        if isinstance(value, int | numbers.Integral):
            return int(value) if -_EXACT <= int(value) <= _EXACT else clean_text(describe(value))
        if isinstance(value, float | numbers.Real):
            return float(value) if math.isfinite(value) else str(float(value))
        if isinstance(value, bytes | bytearray):
            return clean_text(value.decode("utf-8", "backslashreplace"))
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            if depth > _MOST_DEPTH:
                return "[deeper levels cut by mlshim]"
            return self.fields(value, depth) if isinstance(value, Mapping) else self._items(value, depth)
        shape = getattr(value, "shape", None)
        if shape is not None and math.prod(shape) <= self._left:  # A small array or tensor, of any framework.
            plain = value.tolist() if hasattr(value, "tolist") else value.numpy().tolist()
            return self._value(plain, depth + 1)
        return clean_text(describe(value))

    def _items(self, items: Any, depth: int) -> list[Any]:
        cleaned: list[Any] = []
        for item in items:
            if self._left <= 0:
                cleaned.append(f"[{len(items) - len(cleaned)} items cut by mlshim]")
                break
            cleaned.append(self._value(item, depth + 1))
        return cleaned
