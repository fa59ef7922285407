"""The standard's operators, by family."""
