"""Routes Pillow's saving. `Image.open` follows from `open`."""

from mlshim._install.routes import wrap
from mlshim._install.table import Patch

PATCHES = (Patch("PIL.Image", "Image.save", wrap("_files.libraries.save_image", "fp", 1)),)
