"""Reads the numbers and truth values that tuners and shells write."""

from __future__ import annotations

import re
from collections.abc import Callable
from decimal import Decimal

# The exponent is bounded, since 1e999999999 would take minutes to write out.
_DECIMAL = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0"), False),
}


def is_number(text: str) -> bool:
    return bool(_DECIMAL.fullmatch(text)) or text.lower() in ("-inf", "-infinity")


def truth(text: str) -> bool | None:
    return _TRUTHS.get(text.lower())


def as_integer(text: str, convert: Callable[[str], object]) -> str:
    """Respell `128.0` or `1e3` as an integer, if `convert` refuses it as it stands and takes it so."""
    if not _DECIMAL.fullmatch(text.lstrip(" ")) or text.lstrip(" +-").isdigit():
        return text
    number = Decimal(text)  # Not float, which would round 9007199254740993.0.
    if number != number.to_integral_value():
        return text
    whole = format(number.to_integral_value(), "f")
    return whole if not _takes(convert, text) and _takes(convert, whole) else text


def _takes(convert: Callable[[str], object], text: str) -> bool:
    try:
        convert(text)
    except Exception:  # Each library refuses with its own error, and reports it when it parses for real.
        return False
    return True
