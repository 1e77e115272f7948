"""Routes Keras' file helpers and its `.h5` format.

The helpers would use `tf.io.gfile`, whose files some versions' CSVLogger cannot close, whose cache misses what other
code has just written, and which a job on PyTorch or JAX does not have.
"""

from typing import Any

from mlshim._core.lexical import is_gs
from mlshim._install.routes import Factory, Function, either, load, route, wrap
from mlshim._install.table import Patch

_HELPERS = {
    "File": route("_files.libraries.keras_open"),
    "join": route("_files.libraries.keras_join"),
    "makedirs": route("_files.libraries.keras_makedirs"),
    "isdir": route("_files.os_calls.isdir"),
    "walk": route("_files.os_calls.walk", "top"),
    "getmtime": route("_files.libraries.keras_getmtime"),
    "rmtree": route("_files.shutil_calls.rmtree"),
    "copy": either(route, "_files.shutil_calls.copy"),
    **{name: route(f"_files.os_calls.{name}") for name in ("exists", "listdir", "remove")},
}


def _failing_as_gfile_does(factory: Factory) -> Factory:
    def wrapped(original: Function) -> Function:
        routed = factory(original)

        def call(*args: Any, **options: Any) -> Any:
            try:
                return routed(*args, **options)
            except OSError as exc:
                if not is_gs(exc.filename):
                    raise
                raise load("_files.libraries.also_tensorflows")(exc).with_traceback(exc.__traceback__) from None

        return call

    return wrapped


PATCHES = (
    *(
        Patch("keras.src.utils.file_utils", name, _failing_as_gfile_does(factory), optional=True)
        for name, factory in _HELPERS.items()
    ),
    Patch(
        "keras.src.legacy.saving.legacy_h5_format",
        "save_model_to_hdf5",
        wrap("_files.libraries.save_h5_model", "filepath", 1),
    ),
)
