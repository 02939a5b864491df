"""Format tags: the order of a tensor's dimensions in memory."""

import re
import string

from dnnkit.core.errors import InvalidArgument, Unsupported
from dnnkit.replay.job import BLOCKED


def check(tag: str) -> None:
    if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9]*", tag):
        raise InvalidArgument(f"a tag is any, or letters such as abx, axb or nhwc; got {tag!r}")


def order(tag: str, rank: int) -> list[int]:
    """The dimensions, outermost first. A tag with too many loses the last, and x stands for any that are missing."""
    if not (tag.isalpha() and tag.islower()):
        raise Unsupported(BLOCKED)
    if {"n", "o"} & set(tag):  # The letters have meanings, and are not places.
        letters = "".join(letter for letter in "gtnoicdhw" if letter in tag)
    else:
        letters = string.ascii_lowercase[: max(rank, len(tag))]
        tag = tag.replace("x", "".join(letter for letter in letters if letter not in tag))
    places = [letters.find(letter) for letter in tag]
    if sorted(places) != list(range(max(rank, len(places)))):
        raise InvalidArgument(f"the tag {tag} does not name each of {rank} dimensions once")
    return [place for place in places if place < rank]


def weights_order(tag: str, rank: int, *, grouped: bool, transposed: bool) -> list[int]:
    """oneDNN's weights are groups, outputs, inputs and the window. Ours join the groups to their first dimension."""
    if "o" in tag:
        grouped = "g" in tag
    found = [place - grouped for place in order(tag, rank + grouped)]
    if transposed:
        found = [{0: 1, 1: 0}.get(place, place) for place in found]
    if grouped and found.index(-1) + 1 != found.index(0):
        raise Unsupported(f"{BLOCKED}, and the weights' tag {tag} parts the groups from their channels")
    return [place for place in found if place >= 0]
