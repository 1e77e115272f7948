"""The only owner of local copies of objects."""
