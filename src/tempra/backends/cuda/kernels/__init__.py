"""The GPU's kernel templates, one family to a file."""
