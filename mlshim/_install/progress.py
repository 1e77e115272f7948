"""The rows for tqdm, in a job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlshim._install.table import Patch, Row


def _by(name: str) -> Callable[[Any], Any]:
    def factory(original: Any) -> Any:
        from mlshim._logs import bars

        return getattr(bars, name)(original)

    return factory


_REPORTING = ("set_postfix", "set_postfix_str", "set_description", "set_description_str")

BARS: tuple[Row, ...] = (
    Patch("tqdm.std", "tqdm.display", _by("display")),
    Patch("tqdm.std", "tqdm.clear", _by("clear")),
    *(Patch("tqdm.std", f"tqdm.{name}", _by("reporting")) for name in _REPORTING),
)
