"""The types and the tactics that a function of `tensorrt.plugin` offers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tempra.compat.tensorrt.foundation.enums import DataType

_SPELLINGS = {"FP32": "FLOAT", "FP16": "HALF"}


class AutoTuneCombination:
    """In "FP32|FP16, INT32", commas part the tensors, and the nth choices of all go together."""

    def __init__(
        self, io_types: str = "", layouts: str = "", tactics: Iterable[int] | None = None
    ) -> None:
        self._choices: dict[int, list[tuple[str, str]]] = {}
        self._tactics = [*map(int, tactics or ())]
        types, formats = io_types.split(",") if io_types else [], layouts.split(",")
        for number, kinds in enumerate(types):
            self.pos([number], kinds, formats[number % len(formats)] or "LINEAR")

    def pos(self, pos: Iterable[int], io_types: str, layouts: str = "LINEAR") -> None:
        """A star between layouts allows each of them."""
        kinds, formats = ([x.strip() for x in text.split("|")] for text in (io_types, layouts))
        count = max(len(kinds), len(formats))
        pairs = [(kinds[n % len(kinds)], formats[n % len(formats)]) for n in range(count)]
        self._choices |= dict.fromkeys(pos, pairs)

    def tactics(self, tactics: Iterable[int]) -> None:
        self._tactics = [*map(int, tactics)]

    def _linear(self) -> Iterator[dict[int, int]]:
        """The types by position, for each choice in which all tensors can be row-major."""
        for n in range(max(map(len, self._choices.values()), default=1)):
            chosen = {place: pairs[n % len(pairs)] for place, pairs in self._choices.items()}
            if all("LINEAR" in layouts.split("*") for _, layouts in chosen.values()):
                yield {place: DataType[_SPELLINGS.get(x, x)] for place, (x, _) in chosen.items()}
