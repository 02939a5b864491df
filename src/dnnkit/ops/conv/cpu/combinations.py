"""Multiplying vectors by a small constant matrix, in few operations.

Winograd's points come with both signs, so his matrices have pairs of rows, or of columns, that differ only in some
signs. Such a pair shares its even and its odd part, which nearly halves the work.
"""

from collections.abc import Sequence

from dnnkit.backends.cpu.builder import Builder
from dnnkit.backends.cpu.values import Value

Row = Sequence[float]


def combine(b: Builder, matrix: Sequence[Row], values: Sequence[Value]) -> list[Value]:
    """For each row, the sum of the values with those factors."""
    columns: list[Row] = list(zip(*matrix))
    values, results = list(values), {}
    for first, second in _mirrored_pairs(columns):
        columns[first], columns[second] = _even_and_odd(columns[first], columns[second])
        values[first], values[second] = values[first] + values[second], values[first] - values[second]
    rows = list(zip(*columns))
    for first, second in _mirrored_pairs(rows):
        even, odd = _even_and_odd(rows[first], rows[second])
        factor = next(each for each in reversed(odd) if each)
        middle, step = _sum(b, even, values), _sum(b, [each / factor for each in odd], values)
        results[first], results[second] = _add(b, middle, factor, step), _add(b, middle, -factor, step)
    return [results[index] if index in results else _sum(b, row, values) for index, row in enumerate(rows)]


def _mirrored_pairs(rows: Sequence[Row]) -> list[tuple[int, int]]:
    waiting: dict[tuple[float, ...], int] = {}
    pairs = []
    for index, row in enumerate(rows):
        sizes = tuple(map(abs, row))
        if sizes in waiting and all(map(any, _even_and_odd(rows[waiting[sizes]], row))):
            pairs.append((waiting.pop(sizes), index))
        else:
            waiting[sizes] = index
    return pairs


def _even_and_odd(first: Row, second: Row) -> tuple[Row, Row]:
    return [(x + y) / 2 for x, y in zip(first, second)], [(x - y) / 2 for x, y in zip(first, second)]


def _sum(b: Builder, factors: Row, values: Sequence[Value]) -> Value:
    """Starting from a factor of 1 saves a multiplication."""
    (factor, total), *rest = sorted((pair for pair in zip(factors, values) if pair[0]), key=lambda pair: pair[0] != 1)
    if factor != 1:
        total *= factor
    for factor, value in rest:
        total = _add(b, total, factor, value)
    return total


def _add(b: Builder, total: Value, factor: float, value: Value) -> Value:
    return total + value if factor == 1 else total - value if factor == -1 else b.fma(value, factor, total)
