"""Goes on the PYTHONPATH of the program that `mlshim run` starts, so it holds no other name to import."""
