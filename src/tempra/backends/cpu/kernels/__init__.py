"""The CPU's kernel templates, one family to a file."""
