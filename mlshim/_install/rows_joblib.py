"""Routes joblib's memory maps, and the functions that `Memory` saved in a class. `dump` follows from `open`."""

import io
import os

from mlshim._install.routes import wrap
from mlshim._install.table import Patch

_BACKEND = "joblib._store_backends"

PATCHES = (
    Patch("joblib.numpy_pickle", "load", wrap("_files.maps.joblib_load", "filename"), sweep=True),
    Patch(_BACKEND, "FileSystemStoreBackend._open_item", lambda _: io.open),
    Patch(_BACKEND, "FileSystemStoreBackend._item_exists", lambda _: lambda path: os.path.exists(path)),
    Patch(_BACKEND, "FileSystemStoreBackend._move_item", lambda _: os.replace),
)
