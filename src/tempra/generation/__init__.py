"""Generating tokens with a decoder's engine."""

from tempra.generation.loop import generate

__all__ = ["generate"]
