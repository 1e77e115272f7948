"""Routes `shutil`. `copystat`, `unpack_archive` and `disk_usage` follow from `os`."""

from mlshim._install.routes import either, route, wrap
from mlshim._install.table import Patch

PATCHES = (
    Patch("shutil", "copyfile", either(route, "_files.shutil_calls.copyfile"), sweep=True),
    Patch("shutil", "copy", either(route, "_files.shutil_calls.copy"), sweep=True),
    Patch("shutil", "copy2", either(route, "_files.shutil_calls.copy2"), sweep=True),
    Patch("shutil", "move", either(route, "_files.shutil_calls.move"), sweep=True),
    Patch("shutil", "copytree", either(wrap, "_files.shutil_calls.copytree"), sweep=True),
    Patch("shutil", "rmtree", route("_files.shutil_calls.rmtree"), sweep=True),
    Patch("shutil", "make_archive", wrap("_files.shutil_calls.make_archive", "root_dir", 2), sweep=True),
)
