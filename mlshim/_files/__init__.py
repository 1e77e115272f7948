"""Python's file calls on `gs://` paths."""
