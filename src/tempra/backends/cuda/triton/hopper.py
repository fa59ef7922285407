"""The Gluon functions that generated kernels call, for Hopper's asynchronous hardware.

Gluon is Triton with layouts and shared memory in the open. Tiles and barriers come in rings, and
a `use` counts from the first: it picks a slot, and for a barrier also the phase to wait for.
The interpreter cannot run Gluon, so the tests have a twin of each function.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
# mypy: disable-error-code=annotation-unchecked

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

warp_specialize = gl.warp_specialize


@gluon.jit
def barriers(COUNT: gl.constexpr):
    ring = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(COUNT):
        mbarrier.init(ring.index(slot), count=1)
    return ring


@gluon.jit
def tiles(descriptor, COUNT: gl.constexpr):
    shape: gl.constexpr = _ring_shape(COUNT, descriptor.block_shape)
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.constexpr_function
def _ring_shape(count, shape):
    return [count, *shape]


@gluon.jit
def _slot(ring, use):
    return ring.index(use % ring.shape[0])


@gluon.jit
def _matrix(ring, use):
    tile = _slot(ring, use)
    if tile.rank > 2:
        tile = tile.reshape([tile.shape[tile.rank - 2], tile.shape[tile.rank - 1]])
    return tile


@gluon.jit
def wait(ring, use):
    """Until that use is complete. Those before the first, by up to a round, are so at once."""
    later = use + ring.shape[0]
    mbarrier.wait(_slot(ring, later), (later // ring.shape[0] + 1) & 1)


@gluon.jit
def signal(ring, use, condition):
    mbarrier.arrive(_slot(ring, use), pred=condition)


@gluon.jit
def expect(ring, use, BYTES: gl.constexpr):
    """That use is complete once so many bytes have been fetched for it."""
    mbarrier.expect(_slot(ring, use), BYTES)


@gluon.jit
def fetch(descriptor, place, ring, slot, arrivals, use):
    tma.async_copy_global_to_shared(descriptor, place, _slot(arrivals, use), _slot(ring, slot))


@gluon.jit
def read(ring, slot, like):
    return _matrix(ring, slot).load(like.type.layout)


@gluon.jit
def store(descriptor, place, ring, slot, tile):
    """Through that slot, which stays busy until `wait_for_stores`."""
    _matrix(ring, slot).store(tile)
    hopper.fence_async_shared()
    tma.async_copy_shared_to_global(descriptor, place, _slot(ring, slot))


@gluon.jit
def wait_for_stores():
    tma.store_wait(0)


@gluon.constexpr_function
def _sums_layout(warps, columns, operand):
    width = min(columns, 128) if operand.is_int() else columns  # Triton has no wider instruction.
    instruction = [16, width, 256 // operand.primitive_bitwidth]
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], instruction)


@gluon.jit
def zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr, TYPE: gl.constexpr, rights):
    return gl.zeros((ROWS, COLUMNS), TYPE, _sums_layout(gl.num_warps(), COLUMNS, rights.dtype))


@gluon.jit
def start(sums):
    """Sums that the tensor cores work on in the background, until they are `finished`."""
    return hopper.warpgroup_mma_init(sums)


@gluon.jit
def multiply(lefts, rights, use, sums):
    right = _matrix(rights, use).permute((1, 0))
    return hopper.warpgroup_mma(_matrix(lefts, use), right, sums, is_async=True)


@gluon.jit
def finished(sums, PENDING: gl.constexpr):
    """Waits until no more than so many of the latest products are under way."""
    return hopper.warpgroup_mma_wait(PENDING, deps=sums)


@gluon.jit
def row_major(tile):
    """With each thread's registers in the order of memory, or else Triton moves them one by one."""
    layout: gl.constexpr = _sorted_registers(gl.to_linear_layout(tile.type.layout, tile.shape))
    return gl.convert_layout(tile, layout, assert_trivial=True)


@gluon.constexpr_function
def _sorted_registers(layout):
    registers = sorted(basis for basis in layout.reg_bases if any(basis))
    return gl.DistributedLinearLayout(
        registers, layout.lane_bases, layout.warp_bases, layout.block_bases, layout.shape
    )


# Operands that go through registers. Tensor cores give each of four neighbouring threads every
# fourth word of a row. With the words of both operands transposed in fours, each thread can load
# its own as one vector. The same goes for the columns of a result.


@gluon.jit
def _transposed_words(tile, BEFORE: gl.constexpr, AFTER: gl.constexpr, WORD: gl.constexpr):
    rows: gl.constexpr = tile.shape[0]
    columns: gl.constexpr = tile.shape[1]
    words = tile.reshape(rows, columns // (BEFORE * AFTER * WORD), BEFORE, AFTER, WORD)
    return words.permute(0, 1, 3, 2, 4).reshape(rows, columns)


@gluon.constexpr_function
def _operand_word(dtype):
    return 32 // dtype.primitive_bitwidth


@gluon.constexpr_function
def _words_in_a_vector(length, word):
    return min(length // (4 * word), 4)


@gluon.jit
def weights(TYPE: gl.constexpr, COUNT: gl.constexpr, DEPTH: gl.constexpr, COLUMNS: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([COLUMNS, DEPTH], TYPE)
    return gl.allocate_shared_memory(TYPE, [COUNT, COLUMNS, DEPTH], layout)


@gluon.jit
def keep(ring, slot, tile, WIDENS: gl.constexpr):
    """Put a tile of weights where `dot` wants it. If it `WIDENS`, the sums must be `widened`."""
    word: gl.constexpr = _operand_word(tile.dtype)
    words: gl.constexpr = _words_in_a_vector(tile.shape[0], word)
    layout: gl.constexpr = gl.BlockedLayout([words * word, 1], [4, 8], [1, gl.num_warps()], [0, 1])
    tile = gl.set_auto_layout(tile, layout)
    if WIDENS:
        tile = _transposed_words(tile, 4, _words_in_a_vector(tile.shape[1], 2), 2)
    _slot(ring, slot).store(_transposed_words(tile.permute(1, 0), 4, words, word))
    hopper.fence_async_shared()


@gluon.jit
def dot(tile, ring, slot, sums):
    word: gl.constexpr = _operand_word(tile.dtype)
    words: gl.constexpr = _words_in_a_vector(tile.shape[1], word)
    tile = gl.set_auto_layout(tile, gl.DotOperandLayout(0, sums.type.layout, words * word))
    layout: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, word)
    left = gl.convert_layout(_transposed_words(tile, 4, words, word), layout, assert_trivial=True)
    return hopper.warpgroup_mma(left, _slot(ring, slot).permute((1, 0)), sums)


@gluon.jit
def widened(sums):
    """With up to eight neighbouring columns in each thread."""
    return _transposed_words(sums, _words_in_a_vector(sums.shape[1], 2), 4, 2)


# Triton has only signed products. Where the adapter sees these names, it changes the instruction.
multiply_unsigned, dot_unsigned = multiply, dot
