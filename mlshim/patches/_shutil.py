"""Routes `shutil`. `copystat`, `unpack_archive` and `disk_usage` follow from `os`."""

from mlshim.patches._routes import either, route, wrap
from mlshim.patches._table import Patch

PATCHES = (
    Patch("shutil", "copyfile", either(route, "dropin._shutil.copyfile"), sweep=True),
    Patch("shutil", "copy", either(route, "dropin._shutil.copy"), sweep=True),
    Patch("shutil", "copy2", either(route, "dropin._shutil.copy2"), sweep=True),
    Patch("shutil", "move", either(route, "dropin._shutil.move"), sweep=True),
    Patch("shutil", "copytree", either(wrap, "dropin._shutil.copytree"), sweep=True),
    Patch("shutil", "rmtree", route("dropin._shutil.rmtree"), sweep=True),
    Patch("shutil", "make_archive", wrap("dropin._shutil.make_archive", "root_dir", 2), sweep=True),
)
