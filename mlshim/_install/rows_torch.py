"""Routes PyTorch's saving and loading, whose native halves open paths themselves."""

from mlshim._install.routes import substitute
from mlshim._install.table import Patch

_read = substitute("_files.libraries.read_staged", "f")
_write = substitute("_files.libraries.write_staged", "f", 1)

PATCHES = (
    Patch("torch.serialization", "save", _write, sweep=True),
    Patch("torch.serialization", "load", _read, sweep=True),
    Patch("torch.jit._serialization", "save", _write, sweep=True),
    Patch("torch.jit._serialization", "load", _read, sweep=True),
    Patch("torch.jit._script", "ScriptModule.save", _write),
    Patch("torch.jit._script", "RecursiveScriptModule.save", _write),
)
