"""Copy an input of few channels, such as an image, so that its patches are aligned vectors."""

from __future__ import annotations

from dataclasses import replace

from tempra.backends.cuda.targets import packs_tightly
from tempra.lowering.formulas.lazy import Lazy, position_in, stored_in, strides_of
from tempra.lowering.kernel_graph import KernelBuilder
from tempra.lowering.kernels import ConvKernel, LoopKernel, MatmulKernel, Store
from tempra.lowering.products import as_matmul
from tempra.scheduling.staging import with_padding, with_stored_image
from tempra.symbolic import dims, scalar
from tempra.symbolic.dims import Dim

VECTOR_BYTES = 16


def aligned_patches(
    conv: ConvKernel, builder: KernelBuilder
) -> tuple[MatmulKernel, ConvKernel | None]:
    """The convolution as a product that needs no masks, and as an image if it still is one.

    A row of the window is one aligned run. With four channels a vector is two pixels, so the window
    gets an even width, with weights of zero.
    """
    if conv.is_integer and packs_tightly(conv.windows, dims.typical(conv.x.shape[-1])):
        conv = _in_pairs_of_rows(conv)
    channels, lanes = conv.x.shape[-1], VECTOR_BYTES // conv.precision.itemsize
    *windows, last = conv.windows
    in_pairs = dims.at_most(2 * channels, lanes) and last.dilation == 1 and last.stride % 2 == 0
    channels = lanes // 2 if in_pairs else dims.ceildiv(channels, lanes) * lanes
    has_extra_tap = in_pairs and last.size % 2 == 1
    windows.append(last := replace(last, size=last.size + has_extra_tap))
    filters = (conv.weights.shape[0], *(window.size for window in windows), channels)
    weights = conv.weights.padded((0,) * len(filters), filters)
    conv = replace(conv, weights=weights, windows=tuple(windows))
    conv = with_padding(conv, (2 * dims.ceildiv(last.reach + last.before, 2), channels))
    if has_extra_tap and not conv.is_integer:
        return _with_extra_tap_cleared(conv, builder), None
    conv = with_stored_image(builder, conv, conv.precision)
    return as_matmul(conv), conv


def _with_extra_tap_cleared(conv: ConvKernel, builder: KernelBuilder) -> MatmulKernel:
    """A weight of zero times an infinite pixel is NaN, so the extra tap must read a zero as well.

    The image is stored twice, and the second copy has zeros for its odd pixels. The last pair of
    taps in each row of the window reads that copy.
    """
    image = conv.x
    size, strides = dims.product(image.shape), strides_of(image.shape)
    buffer = builder.buffer(conv.precision, 2 * size, constant=image.is_constant)
    is_even = scalar.less(position_in(image.shape)[-2] % 2, 1)
    cleared = replace(image, value=scalar.select(is_even, image.value, 0))
    second = Store.strided(buffer, strides, cleared, size)
    builder.add(LoopKernel(Store.strided(buffer, strides, image), other_results=(second,)))
    matmul = as_matmul(replace(conv, x=stored_in(buffer, image.shape)))
    pairs, depth = conv.windows[-1].size // 2, position_in(matmul.a.shape)[2]
    is_last = (depth // (2 * image.shape[-1]) % pairs + 1) // pairs
    step = is_last * size
    patches = matmul.a.with_loads(lambda x: scalar.load(x.buffer, x.offset + step, x.mask))
    return replace(matmul, a=patches)


def _in_pairs_of_rows(conv: ConvKernel) -> ConvKernel:
    """A stride of two rows as a stride of one, over pixels that hold the channels of both."""
    down, across = conv.windows
    taps = -(-down.size // 2)

    def paired(x: Lazy, before: Dim, pairs: Dim) -> Lazy:
        count, _, width, _ = x.shape
        x = x.padded((0, before, 0, 0), (count, 2 * pairs, width, 4))
        return x.view(
            (count, pairs, width, 8), lambda at: (at[0], 2 * at[1] + at[3] // 4, at[2], at[3] % 4)
        )

    return replace(
        conv,
        x=paired(conv.x, down.before, down.outputs + taps - 1),
        weights=paired(conv.weights, 0, taps),
        windows=(replace(down, size=taps, stride=1, before=0), across),
    )
