"""Acts on a repaired command line: one warning for what was ignored, and the log level."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

from mlshim._core import identity, notices
from mlshim._flags.grammar import UsageError
from mlshim._flags.reader import VERBOSITY, Repaired


def announce(
    repaired: Repaired,
    *,
    strict: bool = False,
    knows_verbosity: bool = False,
    warn: Callable[[str], None] = notices.warn_once,
) -> None:
    """Say what became of undeclared flags, by name only: a value may be a secret."""
    if strict and repaired.ignored:
        raise UsageError(f"unrecognized arguments: {_listed(repaired.ignored)}")
    level = identity.log_level(repaired.absorbed.get(VERBOSITY))
    said = []
    if repaired.ignored:
        said.append(f"ignoring unknown flags and their values: {_listed(repaired.ignored)}")
    if repaired.typos:
        said.append(f"left over after parsing: {_listed(repaired.typos)}")
    if level is not None and not knows_verbosity:
        said.append(f"{VERBOSITY} is not one of the trainer's flags, so it only sets the log level")
    said += repaired.cautions
    if said:
        warn("; ".join(said))
    if level is not None:  # Last, or `--verbosity ERROR` would hide the warning.
        logging.getLogger().setLevel(level)


def _listed(flags: Mapping[str, str | None]) -> str:
    return ", ".join(f"{name} (did you mean {meant}?)" if meant else name for name, meant in flags.items())
