"""Marks that several files of tests share."""

import pytest

on_gpus = pytest.mark.parametrize(
    "backend", ["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)]
)
