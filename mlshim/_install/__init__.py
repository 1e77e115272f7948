"""Which names `install()` replaces, as tables, and the undo."""
