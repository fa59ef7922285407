"""The old name of `calibration.cache`, until tools/facades has moved."""

from tempra.precision.calibration.cache import as_text

__all__ = ["as_text"]
