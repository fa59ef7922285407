"""The benchmark models, in sets. Weights are seeded and random, except in `pretrained`."""

from benchmarks.models.exports import EXPORTS
from benchmarks.models.workloads import WORKLOADS
from benchmarks.models.zoo import ZOO

SETS = {"zoo": ZOO, "workloads": WORKLOADS, "exports": EXPORTS}
MODELS = {name: model for models in SETS.values() for name, model in models.items()}
