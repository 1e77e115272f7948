"""What went wrong, as data and in its forms, and the known causes."""
