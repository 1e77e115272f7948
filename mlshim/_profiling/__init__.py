"""Finds and probes CUPTI, and takes traces where that is safe."""
