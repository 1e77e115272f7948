"""Quick looks at the environment, for paths that every file call or log record takes."""

import os


def undecoded() -> "dict[str | bytes, str | bytes]":
    """Comparing or searching this is many times faster than going through `os.environ`."""
    return getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]


def get(name: str) -> "str | None":
    data = undecoded()
    if data is os.environ or not os.supports_bytes_environ:
        return os.environ.get(name)
    value = data.get(name.encode())
    return os.fsdecode(value) if isinstance(value, bytes) else None
