"""Stands for `tensorrt` under `tempra compat`, which puts this folder on the path."""

import sys

from tempra.compat import host_cuda, tensorrt

host_cuda.supply_to_polygraphy()
sys.modules["tensorrt"], sys.modules["tensorrt.plugin"] = tensorrt, tensorrt.plugin
