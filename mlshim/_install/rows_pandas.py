"""Routes pandas to `open`, with or without gcsfs. Parquet, and calls with `storage_options`, keep their own client."""

from __future__ import annotations

from typing import Any

from mlshim._install.routes import Function, route, substitute
from mlshim._install.table import Patch

_STORAGE_OPTIONS_POSITION = 4


def _locate(original: Function) -> Function:
    routed = substitute("_files.libraries.as_plain_path", "filepath_or_buffer")(original)

    def locate(*args: Any, **options: Any) -> Any:
        own_client = options.get("storage_options") or any(args[_STORAGE_OPTIONS_POSITION:])
        return (original if own_client else routed)(*args, **options)

    return locate


PATCHES = (
    Patch("pandas.io.common", "_get_filepath_or_buffer", _locate),
    Patch("pandas.io.common", "check_parent_directory", route("_files.libraries.needs_no_folder")),
)
