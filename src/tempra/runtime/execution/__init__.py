"""The parts of running a program that are the same on every device."""
