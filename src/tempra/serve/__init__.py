"""Engines behind the Open Inference Protocol, alone or on Ray, and in Ray Data's batch jobs.

A request passes through `frontend/`, which reads it with `protocol/`, to the `ModelHost`, which has
one `Batcher` for each engine. With several front ends, a socket lies between them and the host.
"""

from tempra.serve.scoring import Scorer

__all__ = ["Scorer"]
