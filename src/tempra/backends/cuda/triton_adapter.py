"""The one place that knows Triton's private compiler interface, for releases 3.6 to 3.8.

`serve` is a worker process: each line of its input is a source, and each of its output a binary.
"""

from __future__ import annotations

import base64
import json
import linecache
import os
import sys
from types import ModuleType
from typing import Any


def define(text: str, intrinsics: ModuleType) -> Any:
    """The Triton function for a kernel's source."""
    import triton

    name = f"<kernel {abs(hash(text))}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"__name__": "kernel", "tl": triton.language, "intrinsics": intrinsics}
    exec(compile(text, name, "exec"), scope)
    return triton.jit(scope["kernel"])


def compile_kernel(text: str, types: list[str], warps: int, stages: int, architecture: int) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from tempra.backends.cuda import intrinsics

    kernel = define(text, intrinsics)
    # Without the promise of alignment, Triton emits scalar loads and no pipelining.
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types) if kind[0] == "*"}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), {}, aligned)
    options = {"num_warps": warps, "num_stages": stages}
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)


def _reply(request: dict[str, Any]) -> dict[str, Any]:
    try:
        built = compile_kernel(**request)
    except Exception as error:  # noqa: BLE001 - Triton's failures have no common class
        return {"error": f"{error}\n{error.__cause__ or ''}".strip()}
    meta = built.metadata
    assert not meta.global_scratch_size, "the launcher passes null scratch pointers"
    return {
        "cubin": base64.b64encode(built.asm["cubin"]).decode(),
        "name": meta.name,
        "threads": meta.num_warps * 32,
        "shared_bytes": meta.shared,
        "scratch_pointers": 2,
        # Triton may move a tile as several narrower boxes.
        "boxes": [(x["block_size"], x["swizzle"]) for x in meta.tensordesc_meta or ()],
    }


def serve() -> None:
    # Whatever Triton prints must not get into the replies.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        replies.write(json.dumps(_reply(json.loads(line))) + "\n")
