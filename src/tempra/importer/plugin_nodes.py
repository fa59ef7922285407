from tempra.importer.plugins.nodes import FunctionDraft, KernelDraft

__all__ = ["FunctionDraft", "KernelDraft"]
