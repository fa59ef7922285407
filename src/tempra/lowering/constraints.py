"""What lowering and scheduling need to know about a device. Each back end gives its own."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.lowering.formulas.encoded import CodeLayout


@dataclass(frozen=True)
class Constraints:
    """The defaults ask for no special treatment."""

    # How many independent pieces of work fill the device. A reduction with too few results for
    # that is done in chunks. With 0, none is.
    blocks: int = 0
    # The same, for a device that splits only what one kernel would do very slowly.
    fallback_blocks: int = 0
    # Whether a kernel may have several results.
    merges_kernels: bool = False
    # The costliest operand that a product computes as it goes, if there is a limit.
    prologue_cost: int | None = None
    # The most columns that a product may write far apart in memory, if there is a limit.
    scattered_columns: int | None = None
    # Whether a kernel that reads one of the caller's tensors costs the host time in each run.
    patches_inputs: bool = False
    # Whether kernels can report values that overflow float16.
    checks_overflow: bool = False
    # How its kernels want the codes of encoded weights, if they decode them.
    code_layout: CodeLayout | None = None
    # The most rows for which a product decodes such weights as it goes, if there is a limit.
    decoding_rows: int | None = None
