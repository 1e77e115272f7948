"""This process and its job. `import mlshim` loads this file, so it holds no code."""
