"""Loads and stores that touch only the elements that their masks select."""

from __future__ import annotations

from dataclasses import dataclass

from tempra.backends.cpu.llvm.ir import BYTES, IrBuilder, IrValue, constant, type_of
from tempra.symbolic.dims import Dim

# A load that is masked off reads these instead, which needs no branch. The widest is 64 doubles.
_ZEROS = IrValue("@zeros", "ptr")
_ZEROS_DEFINITION = "@zeros = internal constant [512 x i8] zeroinitializer, align 64"
_TRUE, _FALSE = constant(True, "i1"), constant(False, "i1")
_LINE_BYTES, _AHEAD_BYTES = 64, 2048
_SHORT_STRIDES = (-1, 2, 3, 4)


@dataclass(frozen=True)
class LaneAddresses:
    """`lanes` elements: in a row from `start`, or else at `offsets` from it."""

    start: IrValue
    element: str
    lanes: int
    offsets: IrValue | None = None
    stride: Dim | None = None  # It is the step between the offsets, if that is even.


def load(b: IrBuilder, place: LaneAddresses, mask: IrValue | None) -> IrValue:
    """Lanes that are masked off read as zero. A scalar mask stands for all lanes."""
    start, element, lanes = place.start, place.element, place.lanes
    # Other targets have no masked loads, and LLVM would branch for each element.
    has_masks = "avx2" in b.machine.features and BYTES[element] == 4
    if place.stride in _SHORT_STRIDES and lanes <= b.machine.lanes and has_masks:
        return _load_spaced(b, place, mask)
    if place.offsets is not None:
        if mask is None:
            return b.lanewise(
                lambda at: b.read(b.advanced(start, at, element), element), place.offsets
            )
        pointers = b.select(mask, b.advanced(start, place.offsets, element), _zeros(b))
        return b.lanewise(lambda pointer: b.read(pointer, element), pointers)
    if mask is None:
        return b.read(start, element, lanes)
    if mask.lanes == 1:
        return b.read(b.select(mask, start, _zeros(b)), element, lanes)
    if "avx2" in b.machine.features and "avx512f" not in b.machine.features and BYTES[element] >= 4:
        mask = _hidden(b, mask)
    arguments = f"{_aligned(start, element)}, {mask}, {b.splat(constant(0, element), lanes)}"
    instruction = f"call {type_of(element, lanes)} @llvm.masked.load({arguments})"
    return b.compute(instruction, element, lanes)


def _hidden(b: IrBuilder, mask: IrValue) -> IrValue:
    """The same mask, but LLVM cannot fold it.

    For AVX2, LLVM 22 may fold a mask of no lanes into a constant that is not zero in its unused
    bits, and then takes that for a mask of all lanes. The load would read beyond its tensor.
    """
    words, lanes = b.convert("sext", mask, "i32"), mask.lanes
    eights = ([n % lanes for n in range(start, start + 8)] for start in range(0, lanes, 8))
    registers = [b.opaque(b.shuffle(words, picks)) for picks in eights]
    return b.compare("slt", b.shuffle(b.concatenated(registers), range(lanes)), 0)


def _load_spaced(b: IrBuilder, place: LaneAddresses, mask: IrValue | None) -> IrValue:
    """Load all that lies between the lanes too, masked off, and pick the lanes out of that."""
    assert isinstance(place.stride, int)
    lanes, low = place.lanes, min(place.stride * (place.lanes - 1), 0)
    places = [place.stride * lane - low for lane in range(lanes)]
    width = 1 << max(places).bit_length()
    sources = [places.index(n) if n in places else lanes for n in range(width)]
    wanted, unwanted = (b.splat(x, lanes) for x in (mask or _TRUE, _FALSE))
    span = LaneAddresses(b.advanced(place.start, low, place.element), place.element, width)
    prefetch_ahead(b, place)
    return b.shuffle(load(b, span, b.shuffle(wanted, sources, unwanted)), places)


def prefetch_ahead(b: IrBuilder, place: LaneAddresses) -> None:
    """Masked loads do not set the processor's own prefetcher going, at least on Zen 3."""
    assert isinstance(place.stride, int)
    direction = 1 if place.stride > 0 else -1
    for line in range(0, abs(place.stride) * place.lanes * BYTES[place.element], _LINE_BYTES):
        b.prefetch(b.advanced(place.start, direction * (_AHEAD_BYTES + line), "i8"))


def store(b: IrBuilder, place: LaneAddresses, value: IrValue, mask: IrValue | None) -> None:
    value, element = b.splat(value, place.lanes), place.element
    if place.offsets is not None:
        pointers = _aligned(b.advanced(place.start, place.offsets, element), element)
        mask = mask or b.splat(_TRUE, place.lanes)
        b.do(f"call void @llvm.masked.scatter({value}, {pointers}, {mask})")
    elif mask is not None:
        b.do(f"call void @llvm.masked.store({value}, {_aligned(place.start, element)}, {mask})")
    else:
        b.write(place.start, value)


def _aligned(pointer: IrValue, element: str) -> str:
    return f"{pointer.type} align {BYTES[element]} {pointer.name}"


def _zeros(b: IrBuilder) -> IrValue:
    b.declarations[_ZEROS_DEFINITION] = None
    return _ZEROS
