"""A decoder's kernels, in the real instructions of emulated targets."""

import pytest
from test_narrow_products import HALVES, LEVELS, layers, with_rounded_activations
from test_single_query import SHARED_HEADS

FLOATS = {"codes": layers(0), "levels": LEVELS, "fp16": HALVES, "spans": SHARED_HEADS}


@pytest.mark.parametrize("target", ["avx512", "avx512_vnni", "neon_dot"])
def test_codes_times_rounded_activations(target, emulator, tmp_path):
    emulator.check(layers(4), target, tmp_path, with_rounded_activations)


@pytest.mark.parametrize("target", ["avx512", "neon"])
@pytest.mark.parametrize("case", FLOATS.values(), ids=FLOATS)
def test_floats(case, target, emulator, tmp_path):
    emulator.check(case, target, tmp_path)
