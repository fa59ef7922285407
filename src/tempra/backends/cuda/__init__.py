"""The GPU back end: Triton source for each kernel, compiled ahead of time and chosen by timing."""

from tempra.backends.cuda.backend import BACKEND

find_target = BACKEND.find_target
