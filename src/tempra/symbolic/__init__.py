"""Symbolic dimensions, scalar expressions and element types, which every other part is made of."""
