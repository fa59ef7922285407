"""Tempra's speed beside its peers (`python -m benchmarks`) and its accuracy (`.accuracy`)."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
