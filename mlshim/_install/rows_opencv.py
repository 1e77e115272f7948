"""Routes OpenCV, which answers a path that it cannot open with None or False and no error."""

from __future__ import annotations

from typing import Any

from mlshim._install.routes import Factory, substitute
from mlshim._install.table import Patch

_read = substitute("_files.libraries.read_if_there", "filename")
_write = substitute("_files.libraries.write_staged", "filename")
_refuse = substitute("_files.libraries.refuse", "filename")


def _constructor(factory: Factory) -> Factory:
    """A native class's `__init__` cannot be replaced, so a subclass stands in, and makes instances of the original."""

    def stand_in(original: Any) -> Any:
        routed = factory(original)

        class StandIn(type):
            def __call__(cls, *args: Any, **options: Any) -> Any:
                return routed(*args, **options) if cls is made else super().__call__(*args, **options)

            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, original) if cls is made else super().__instancecheck__(instance)

        made = StandIn(original.__name__, (original,), {"__module__": "cv2", "__doc__": original.__doc__})
        return made

    return stand_in


def _file_storage(original: Any) -> Any:
    reading, writing = _read(original), _refuse(original)

    def make(*args: Any, **options: Any) -> Any:
        flags = args[1] if len(args) > 1 else options.get("flags", 0)
        return (writing if isinstance(flags, int) and flags & 3 else reading)(*args, **options)  # WRITE or APPEND.

    return make


PATCHES = (
    *(Patch("cv2", name, _read, sweep=True) for name in ("imread", "imreadmulti", "imcount", "haveImageReader")),
    *(Patch("cv2", name, _write, sweep=True) for name in ("imwrite", "imwritemulti")),
    Patch("cv2", "VideoCapture", _constructor(_read)),
    Patch("cv2", "VideoWriter", _constructor(_refuse)),
    Patch("cv2", "FileStorage", _constructor(_file_storage)),
)
