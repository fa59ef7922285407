"""Portable twins of `tempra.backends.cuda.triton.nibbles`, for Triton's interpreter."""

import triton.language as tl

from support import twins


def depths(span):
    return tl.arange(0, span)


def load(addresses, mask):
    mask = tl.broadcast(mask, addresses)[0][:, :, None]
    return tl.load(addresses[:, :, None] + tl.arange(0, 4)[None, None, :], mask, 0)


def operands(row, columns):
    """As [column, run, member of a word, word]."""
    assert row.dtype == tl.float16
    members = row.to(tl.float32).reshape(1, row.numel // 32, 8, 4)
    return members.broadcast_to(columns, *members.shape[1:])


def run_sums(words, pairs):
    codes = words[:, :, None, :] >> 4 * tl.arange(0, 8)[None, None, :, None] & 15
    return _each_run(codes * pairs) * 2.0**-24


def operand_sums(pairs):
    return _each_run(pairs) * 2.0**-24


def _each_run(terms):
    return twins.summed(terms, (2, 3))


def warp_sums(terms):
    return terms


def column_sums(shared):
    return twins.summed(shared, 1)
