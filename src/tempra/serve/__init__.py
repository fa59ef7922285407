"""Engines behind the Open Inference Protocol, alone or on Ray, and in Ray Data's batch jobs."""

from tempra.serve.scoring import Scorer

__all__ = ["Scorer"]
