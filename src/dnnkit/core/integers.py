"""Whole-number arithmetic for tiling."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_share(total: int, most: int) -> int:
    """The smallest piece that cuts `total` into as few pieces as `most` does."""
    return ceil_div(total, ceil_div(total, max(most, 1)))


def power_of_two_above(a: int) -> int:
    """The smallest that is at least `a`."""
    return 1 << (a - 1).bit_length()


def power_of_two_below(a: int) -> int:
    """The largest that is at most `a`."""
    return 1 << a.bit_length() - 1
