"""The program that an engine runs, and the file that holds it."""
