"""Rank tensors by the harm that rounding them does, with far fewer runs than there are tensors."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

SECOND_LOOKS = 6

Measure = Callable[[Sequence[str]], float]


class Group(NamedTuple):
    names: Sequence[str]
    effect: float  # of rounding them
    cost: float  # of not rounding them


def ranked(kinds: Sequence[Sequence[str]], effect: Measure, cost: Measure, may_go_on: Iterable[bool]) -> list[Group]:
    """Those most worth keeping first. Each step halves the group where most is at stake, and measures both halves."""
    groups = [Group(names, effect(names), cost(names)) for names in kinds if names]
    for _ in takewhile(bool, may_go_on):
        if not (wide := [group for group in groups if len(group.names) > 1 and group.effect]):
            break
        groups.remove(group := max(wide, key=lambda group: group.effect * group.cost))
        middle = len(group.names) // 2
        groups += [Group(names, effect(names), cost(names)) for names in (group.names[:middle], group.names[middle:])]
    return sorted(groups, key=lambda group: -group.effect / group.cost)


def fewest(groups: list[Group], is_enough: Callable[[list[str]], bool]) -> list[str]:
    """The first that are enough together, less those of the dearest among them that can be spared."""

    def names(some: Sequence[Group]) -> list[str]:
        return [name for group in some for name in group.names]

    kept = groups[: bisect_left(range(len(groups)), True, 1, key=lambda count: is_enough(names(groups[:count])))]
    for dear in sorted(kept, key=lambda group: -group.cost)[:SECOND_LOOKS]:
        if is_enough(names(others := [group for group in kept if group is not dear])):
            kept = others
    return names(kept)
