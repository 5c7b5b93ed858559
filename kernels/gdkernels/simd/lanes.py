"""Operations across the lanes of a vector, and on 64-bit masks of lanes or rows."""

from collections.abc import Callable, Iterator

from llvmlite import ir

from gdkernels.simd.control import Register, loop, while_loop
from gdkernels.simd.memory import Pointer
from gdkernels.simd.values import INDEX, Value, constant, get_builder


def zeros(element: ir.Type, width: int) -> Value:
    return Value(ir.Constant(ir.VectorType(element, width), None))


def create_lane_indices(element: ir.Type, width: int) -> Value:
    return Value(ir.Constant(ir.VectorType(element, width), [constant(n, element).raw for n in range(width)]))


def reduce_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Return the reduction of all lanes with `combine`, broadcast to every lane."""
    distance = 1
    while distance < vector.width:
        vector = combine(vector, vector.shuffle_lanes([lane ^ distance for lane in range(vector.width)]))
        distance *= 2
    return vector


def sum_lanes(vectors: list[Value]) -> Value:
    """Return a vector whose lane i is the sum of `vectors[i]`. Its width is rounded up to a power of two.

    Merging vectors in pairs while summing takes a third of the shuffles of separate horizontal sums.
    """
    width, distance = vectors[0].width, 1
    while len(vectors) > 1:
        lanes = [lane + width * bool(lane & distance) for lane in range(width)]
        partner_lanes = [lane ^ distance for lane in lanes]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle_lanes(lanes, b) + a.shuffle_lanes(partner_lanes, b) for a, b in pairs]
        distance *= 2
    sums = vectors[0]
    while sums.width > distance:
        half = sums.width // 2
        sums = sums.shuffle_lanes([*range(half)]) + sums.shuffle_lanes([*range(half, 2 * half)])
    return sums


def transpose_vectors(vectors: list[Value]) -> list[Value]:
    """Return the transpose of the square matrix whose rows are `vectors`."""
    width, distance, vectors = len(vectors), 1, list(vectors)
    while distance < width:
        low = [width + lane - distance if lane & distance else lane for lane in range(width)]
        high = [lane + distance for lane in low]
        for row in range(width):
            if not row & distance:
                a, b = vectors[row], vectors[row + distance]
                vectors[row], vectors[row + distance] = a.shuffle_lanes(low, b), a.shuffle_lanes(high, b)
        distance *= 2
    return vectors


def compute_nonzero_mask(vector: Value) -> Value:
    """Return an integer whose bit i is set if lane i is nonzero or NaN."""
    return Value(get_builder().bitcast((vector != 0).raw, ir.IntType(vector.width))).astype(INDEX)


def create_low_mask(bit_count: Value) -> Value:
    """Return an integer with its lowest `bit_count` bits set, for 1 <= bit_count <= 64."""
    return constant(-1) >> (64 - bit_count)


def count_bits(mask: Value) -> Value:
    return Value(get_builder().ctpop(mask.raw))


def compute_bit_length(mask: Value) -> Value:
    return 64 - Value(get_builder().ctlz(mask.raw, ir.IntType(1)(0)))


def transpose_bits(source: Pointer, result: Pointer, count: Value, keep_mask: Value) -> None:
    """Set bit j of `result[i]` to bit i of `source[j]`, for at least `count` results, under `keep_mask`."""
    for start in loop(0, count, 8):
        source_bytes = (source.load(0, 64) >> start).astype(ir.IntType(8))
        for bit in range(8):
            result[start + bit] = compute_nonzero_mask(source_bytes & (1 << bit)) & keep_mask


def iterate_set_bits(mask: Value) -> Iterator[Value]:
    """Yield the index of each set bit of `mask` in ascending order, in a run-time loop."""
    remaining = Register(mask)
    with while_loop(lambda: remaining.get() != 0):
        yield Value(get_builder().cttz(remaining.get().raw, ir.IntType(1)(1)))
        remaining.set(remaining.get() & (remaining.get() - 1))
