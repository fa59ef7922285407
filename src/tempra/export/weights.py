"""The weights file: the constants of all an export's programs, side by side.

It has no header. Its size, its checksum and the place of each constant are in the library.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping

import numpy as np
import xxhash

from tempra.program.records import ALIGNMENT, Program
from tempra.symbolic.buffer import Buffer, Role
from tempra.symbolic.dtypes import Array


class WeightsFile:
    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._weights = weights
        self._arrays: list[Array] = []
        self._offsets: dict[Hashable, int] = {}
        self.size = ALIGNMENT  # It ends with padding, so it is never empty, which mmap refuses.

    def offset_of(self, program: Program, buffer: Buffer) -> int:
        """Where a weight or a literal lies. It is added if no other program has asked for it."""
        is_weight = buffer.role is Role.WEIGHT
        array = (self._weights if is_weight else program.literals)[buffer.name]
        key = buffer, None if is_weight else array.tobytes()
        if key not in self._offsets:
            self._offsets[key] = self.size - ALIGNMENT
            self._arrays.append(np.require(array, buffer.dtype, "C").reshape(-1).view(np.uint8))
            self.size += self._arrays[-1].size + -self._arrays[-1].size % ALIGNMENT
        return self._offsets[key]

    def pieces(self) -> Iterator[bytes | memoryview]:
        for array in self._arrays:
            yield array.data
            yield bytes(-array.size % ALIGNMENT)
        yield bytes(ALIGNMENT)

    def checksum(self) -> int:
        digest = xxhash.xxh64()
        for piece in self.pieces():
            digest.update(piece)
        return digest.intdigest()
