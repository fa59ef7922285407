"""An engine as a C library that needs no Python. `docs/export.md` explains it."""

from tempra.export.project import write_project

__all__ = ["write_project"]
