"""Routes `h5py.File`."""

from mlshim._install.routes import once_loaded, wrap
from mlshim._install.table import Patch

PATCHES = (
    Patch("h5py", "File.__init__", wrap("_files.hdf5.start", "name", 1)),
    Patch("h5py", "File.flush", once_loaded("_files.hdf5.flush")),
    Patch("h5py", "File.close", once_loaded("_files.hdf5.close")),
    Patch("h5py", "File.__exit__", once_loaded("_files.hdf5.leave")),
)
