"""Stands for `TopsInference` under `tempra compat`, which puts this folder on the path."""

import sys

from tempra.compat import topsinference

sys.modules["TopsInference"] = topsinference
