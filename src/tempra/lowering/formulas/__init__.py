"""Tensors as formulas for their elements, which fusion substitutes into each other."""
