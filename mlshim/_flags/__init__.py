"""Repairs a command line that its parser refuses."""
