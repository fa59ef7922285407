"""The one place that knows Triton's private compiler interface, for releases 3.6 to 3.8."""

from __future__ import annotations

import inspect
import linecache
import os
import re
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

_NICENESS = 10
_PACKED = re.compile(r"\b(add|sub|min|max)\.([su]16)x2\s+(%\w+), (%\w+), (%\w+);")
_SIGNED_PRODUCT = re.compile(r"(mma\S*)\.s32\.s8\.s8")
_WAIT = re.escape("wgmma.wait_group.sync.aligned 0;")
_SECOND_WAIT = re.compile(rf"({_WAIT}(?:(?!wgmma\.|\$L__BB).)*){_WAIT}", re.DOTALL)
_IN_HALVES = (
    r"{ .reg .b16 a<2>, b<2>; mov.b32 {a0, a1}, \4; mov.b32 {b0, b1}, \5; "
    r"\1.\2 a0, a0, b0; \1.\2 a1, a1, b1; mov.b32 \3, {a0, a1}; }"
)


def define(text: str, modules: Mapping[str, ModuleType], jit: Callable[[Any], Any]) -> Any:
    """The function `kernel` of a source, which may use those modules and define other functions."""
    path = f"<kernel {abs(hash(text))}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    scope: dict[str, Any] = {"__name__": "kernel", **modules}
    exec(compile(text, path, "exec"), scope)
    scope |= {name: jit(x) for name, x in scope.items() if inspect.isfunction(x)}
    return scope["kernel"]


def compile_kernel(
    text: str,
    types: list[str],
    warps: int,
    stages: int,
    architecture: int,
    uses_tcgen05: bool,
    is_gluon: bool,
    registers: int | None,
) -> Any:
    """For a worker, since Triton takes one of these options only from the environment."""
    import triton

    from tempra.backends.cuda.triton import intrinsics

    os.environ["DISABLE_MMA_V5"] = str(int(not uses_tcgen05))
    modules, jit = _gluon() if is_gluon else ({"tl": triton.language}, triton.jit)
    kernel = define(text, {**modules, "intrinsics": intrinsics}, jit)
    signature = dict(zip(kernel.arg_names, types, strict=True))
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    return compile_function(kernel, signature, {}, options, architecture)


def _gluon() -> tuple[dict[str, ModuleType], Any]:
    """Formulas are spelled as in Triton: `tl` has Gluon's functions, and Triton's for the rest."""
    import triton
    from triton.experimental import gluon

    from tempra.backends.cuda.triton import hopper, nibbles

    language = ModuleType("language")
    vars(language).update(vars(triton.language) | vars(gluon.language))
    return {"tl": language, "hopper": hopper, "nibbles": nibbles}, gluon.jit


def compile_function(
    kernel: Any,
    signature: dict[str, str],
    constants: dict[str, Any],
    options: dict[str, Any],
    architecture: int,
    multiples: Collection[str] = (),
) -> Any:
    """`multiples` are the integer parameters that 16 divides, as it does all addresses."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    places = (
        n for n, (name, kind) in enumerate(signature.items()) if kind[0] == "*" or name in multiples
    )
    # Without the promise of alignment, Triton emits scalar loads and no pipelining.
    aligned = {(n,): [["tt.divisibility", 16]] for n in places}
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(
        kernel, signature, constants, aligned
    )
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)


def binary_of(built: Any, is_unsigned: bool = False) -> bytes:
    """The cubin, assembled again if its PTX has something that ptxas 12.8 handles badly.

    LLVM packs small indices into pairs of 16 bits, and ptxas loses the low half of a constant
    operand: `x + (-3, 0)` becomes `x + 0`, and a convolution reads the wrong pixels. And a second,
    needless wait for the tensor cores makes it run all their instructions one at a time.

    With `is_unsigned`, the left operands of its integer products become uint8.
    """
    from triton.compiler.compiler import make_backend

    ptx = _SECOND_WAIT.sub(r"\1", _PACKED.sub(_IN_HALVES, built.asm["ptx"]))
    assert not re.search(r"\.[su]16x2", ptx), "a packed instruction of an unknown form is left"
    if is_unsigned:
        ptx, count = _SIGNED_PRODUCT.subn(r"\1.s32.u8.s8", ptx)
        assert count, "the integer products are in instructions of an unknown form"
    if ptx == built.asm["ptx"]:
        return bytes(built.asm["cubin"])
    target = built.metadata.target
    backend = make_backend(target)
    return bytes(backend.make_cubin(ptx, {}, backend.parse_options({}), target.arch))


def launch_details(built: Any) -> dict[str, Any]:
    """The fields of an `EntryPoint`."""
    meta = built.metadata
    return {
        "name": meta.name,
        "threads": meta.num_warps * 32,
        "shared_bytes": meta.shared,
        "scratch_pointers": 2,
    }


def compile_request(request: dict[str, Any]) -> dict[str, Any]:
    """A worker's job. Triton holds the GIL, and may crash on an odd tile."""
    # The process that hands out the work must never wait for a core.
    os.nice(max(_NICENESS - os.nice(0), 0))
    try:
        built = compile_kernel(**request)
        binary = binary_of(built, "_unsigned(" in request["text"])
    except Exception as error:  # noqa: BLE001 - Triton's failures have no common class
        return {"error": f"{error}\n{error.__cause__ or ''}".strip()}
    meta = built.metadata
    assert not meta.global_scratch_size, "the launcher passes null scratch pointers"
    return {
        "cubin": binary,
        **launch_details(built),
        # Triton may move a tile as several narrower boxes.
        "boxes": [(x["block_size"], x["swizzle"]) for x in meta.tensordesc_meta or ()],
    }
