"""Branches, loops and sequences, which become the actions of a script."""
