"""The work behind the commands, as Python functions."""
