"""CRC32C, Cloud Storage's checksum."""

from __future__ import annotations

import base64
import functools

_POLYNOMIAL = 0x82F63B78
_ONE = 1 << 31  # Polynomials are held bit-reversed, as the checksum holds them.


def extend(crc: int, data: bytes) -> int:
    import google_crc32c

    return int(google_crc32c.extend(crc, data))


def encode(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def decode(text: str | None) -> int | None:
    return int.from_bytes(base64.b64decode(text), "big") if text else None


def combine(first: int, second: int, second_length: int) -> int:
    """The checksum of two runs of bytes joined, from the checksum of each. It lets ranges travel in parallel."""
    return _multiply(_x_to_the(8 * second_length), first) ^ second


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in range(32):
        if a & (_ONE >> bit):
            product ^= b
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return product


@functools.lru_cache(maxsize=256)
def _x_to_the(power: int) -> int:
    if power < 2:
        return _ONE >> power
    half = _x_to_the(power // 2)
    return _multiply(_multiply(half, half), _ONE >> (power % 2))
