"""Routes NumPy. `tofile` and `fromfile` follow from `open`."""

from mlshim._install.routes import once_loaded, route, substitute, wrap
from mlshim._install.table import Patch

PATCHES = (
    Patch("numpy", "load", wrap("_files.libraries.np_load", "file"), sweep=True),
    *(
        Patch("numpy", name, route(f"_files.libraries.np_{name}", "file"), sweep=True)
        for name in ("save", "savez", "savez_compressed")
    ),
    # It would empty the old object before it had formatted a line.
    Patch("numpy", "savetxt", substitute("_files.libraries.write_staged", "fname"), sweep=True),
    Patch("numpy.lib._datasource", "open", route("_files.libraries.np_open_text")),
    Patch("numpy", "memmap.__new__", wrap("_files.maps.create", "filename", 1)),
    Patch("numpy", "memmap.flush", once_loaded("_files.maps.flush")),
)
