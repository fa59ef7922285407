"""The Gluon functions that multiply one row by 4-bit codes on tensor cores.

Tiles are [columns of the weights, runs], where a run is 32 codes in four words that one thread
holds. A warp takes 8 columns by 4 runs at a time, and the warps lie along the runs. The interpreter
cannot run Gluon, so the tests have a twin of each public function.

A mask turns two nibbles of a word into a pair of subnormal float16 numbers. The low nibbles of each
byte are then the upper half of an instruction's first operand, and the high ones its lower half.
Each of a warp's four runs gets two of the second operand's eight columns, one for each kind of
nibble, and is zero in the others. So runs never mix, and each sum lands in the thread that has the
run's scale.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# mypy: disable-error-code=annotation-unchecked

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# $0 to $7 all get the sum. $8 to $15 are the codes, and $16 to $23 the pairs that they multiply.
_WORD = """
    and.b32 a0, ${0}, 0x000f000f; and.b32 a1, ${0}, 0x00f000f0;
    and.b32 a2, ${1}, 0x000f000f; and.b32 a3, ${1}, 0x00f000f0;
    mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
        {{c0, c1, c2, c3}}, {{a0, a1, a2, a3}}, {{${2}, ${3}}}, {{c0, c1, c2, c3}};"""
_RUN = gl.constexpr(
    "{ .reg .b32 a<4>; .reg .f32 c<4>;"
    + "".join(f"mov.f32 c{n}, 0.0;" for n in range(4))
    + "".join(_WORD.format(n, n + 1, n + 8, n + 9) for n in range(8, 16, 2))
    + "fma.rn.f32 c0, c3, 0.0625, c0;"
    + "".join(f"mov.f32 ${n}, c0;" for n in range(8))
    + "}"
)
_CONSTRAINTS = gl.constexpr(",".join(["=f"] * 8 + ["r"] * 16))


@gluon.constexpr_function
def _runs_layout(warps):
    """Of [column, run, 8], for a run's four words or for its eight pairs of operands."""
    return gl.BlockedLayout([1, 1, 8], [8, 4, 1], [1, warps, 1], [2, 1, 0])


@gluon.jit
def load(addresses, mask):
    """The words of the runs that start at those addresses."""
    layout: gl.constexpr = _runs_layout(gl.num_warps())
    addresses = gl.set_auto_layout(addresses, gl.SliceLayout(2, layout))
    word = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]
    mask = gl.broadcast(mask, addresses)[0][:, :, None]
    return gl.load(addresses[:, :, None] + word, mask, 0, eviction_policy="evict_first")


@gluon.jit
def depths(SPAN: gl.constexpr):
    """The indices of the row, dealt so that a thread has both members of its pairs.

    A depth's digits are its run, the half of a word, the byte in that, the nibble, and the word.
    """
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 2, 1, 1, 4], [8, 1, 2, 2, 1], [gl.num_warps(), 1, 1, 1, 1], [4, 3, 2, 1, 0]
    )
    digits = gl.set_auto_layout(gl.arange(0, SPAN).reshape(SPAN // 32, 2, 2, 2, 4), layout)
    # Loads are vectorized only where Triton sees a plain range.
    return gl.arange(0, SPAN, digits.reshape(SPAN).type.layout)


@gluon.jit
def operands(row, COLUMNS: gl.constexpr):
    """Pass a float16 row, in the layout of `depths`, to the threads that multiply by it."""
    runs: gl.constexpr = row.shape[0] // 32
    digits = row.to(gl.uint16, bitcast=True).to(gl.uint32).reshape(runs, 2, 2, 2, 4)
    first, second = gl.split(digits.permute(3, 0, 2, 4, 1))
    pairs = (first | second << 16).reshape(2, runs, 8)
    by_runs: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 0, 1])
    shared = gl.allocate_shared_memory(gl.uint32, pairs.shape, by_runs, pairs)

    # Of [pair of columns, nibble, run, 8]. A run belongs to every fourth pair.
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, 8], [4, 2, 4, 1], [1, 1, gl.num_warps(), 1], [3, 2, 1, 0]
    )
    pairs = shared.load(gl.SliceLayout(0, layout))[None, :, :, :]
    is_own = gl.arange(0, COLUMNS // 2)[:, None] & 3 == gl.arange(0, runs)[None, :] & 3
    is_own = gl.set_auto_layout(is_own[:, None, :, None], layout)
    spread = gl.where(is_own, pairs, 0).reshape(COLUMNS, runs, 8)
    return gl.convert_layout(spread, _runs_layout(gl.num_warps()), assert_trivial=True)


@gluon.jit
def run_sums(words, pairs):
    """Each run's sum of codes times operands, over 2 to the 24."""
    codes = gl.join(words, words >> 8).permute(0, 1, 3, 2).reshape(pairs.shape)
    return _run_sums(gl.convert_layout(codes, pairs.type.layout, assert_trivial=True), pairs)


@gluon.jit
def operand_sums(pairs):
    """Each run's sum of operands, on the same scale. Codes of 8 lose fewer digits than 1s would."""
    return _run_sums(gl.full_like(pairs, 0x88888888), pairs) * 0.125


@gluon.jit
def _run_sums(codes, pairs):
    sums = gl.inline_asm_elementwise(_RUN, _CONSTRAINTS, [codes, pairs], gl.float32, True, 8)
    return gl.reduce(sums, 2, _either)


@gluon.jit
def _either(a, b):
    return a


@gluon.jit
def warp_sums(terms):
    """Each warp's share of each column's sum, in shared memory."""
    warps: gl.constexpr = gl.num_warps()
    parts = terms.reshape(terms.shape[0], terms.shape[1] // (4 * warps), warps, 4)
    sums = gl.sum(gl.sum(parts, 1), 2)
    by_warps: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
    return gl.allocate_shared_memory(gl.float32, sums.shape, by_warps, sums)


@gluon.jit
def column_sums(shared):
    """Each in a thread of its own, so that no thread has more than one result to finish."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [gl.num_warps(), 1], [0, 1])
    return gl.sum(shared.load(layout), 1)
