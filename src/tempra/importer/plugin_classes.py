from tempra.importer.plugins.classes import SHAPE_INPUTS, ClassDraft

__all__ = ["SHAPE_INPUTS", "ClassDraft"]
