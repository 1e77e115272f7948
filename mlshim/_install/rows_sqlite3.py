"""Routes `sqlite3.connect`."""

from __future__ import annotations

from typing import Any

from mlshim._install.routes import Function, load, wrap
from mlshim._install.table import Patch


def _connect(original: Function) -> Function:
    routed = wrap("_files.sqlite.connect", "database")(original)

    def connect(*args: Any, **options: Any) -> Any:
        database = args[0] if args else options.get("database")
        if isinstance(database, str) and database.startswith("file:gs:/"):
            return load("_files.sqlite.connect")(original, *args, **options)
        return routed(*args, **options)

    return connect


PATCHES = (Patch("sqlite3.dbapi2", "connect", _connect, sweep=True),)
