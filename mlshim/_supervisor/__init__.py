"""The processes of `mlshim run`."""
