"""Run another GPU's kernels on this card, as PTX that the driver compiles.

That works for any older GPU, and on Hopper for later ones too, which multiply as sm_89 does.
"""

import os
import re
import tempfile

from tempra.backends.cuda.triton import adapter, compiler
from tempra.program.records import Target
from tempra.runtime.devices import FIRST_GPU

_ON_PAIRS = re.compile(r"\b((?:add|sub|mul|fma)\S*\.f32)x2\s+(%\w+), ([^;]+);")
_OF_THREE = re.compile(r"\b((?:min|max)\S*\.f32)\s+(%\w+), ([^,;]+, [^,;]+), ([^,;]+);")


def _on_halves(found):
    """Hopper has no instructions on pairs of floats."""
    instruction, result, operands = found[1], found[2], found[3].split(", ")
    code = [f"mov.b64 {{low{n}, high{n}}}, {x};" for n, x in enumerate(operands)]
    for half in ("low", "high"):
        sources = ", ".join(f"{half}{n}" for n in range(len(operands)))
        code.append(f"{instruction} {half}0, {sources};")
    return f"{{ .reg .f32 low<3>, high<3>; {' '.join(code)} mov.b64 {result}, {{low0, high0}}; }}"


def _loadable(ptx):
    ptx = re.sub(r"\.target sm_1\d\d\w*", ".target sm_90a", ptx)
    ptx = _OF_THREE.sub(r"{ .reg .f32 both; \1 both, \3; \1 \2, both, \4; }", ptx)
    return _ON_PAIRS.sub(_on_halves, ptx).encode() + bytes(1)


def compile_to_ptx(request):
    """In a worker, stop where Tempra hands the PTX, with its own changes, to the assembler."""
    from triton.backends.nvidia.compiler import CUDABackend

    CUDABackend.make_cubin = lambda self, ptx, *_: _loadable(ptx)
    return adapter.compile_request(request)


def pretend_to_be(name):
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()  # The usual cache must never hold PTX.
    driver, compiler.compile_request = FIRST_GPU.driver, compile_to_ptx
    driver.gpu.target, driver.target_name = Target("cuda", name), name
