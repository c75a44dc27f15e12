"""Values that are computed only if someone asks, so that weighing a merge never touches its weights."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray

T = TypeVar("T", covariant=True)
Array = NDArray[Any]


class Lazy(Generic[T]):
    """`function(*arguments)`, where arguments may be lazy too. Only small results should be `keep`."""

    __slots__ = ("arguments", "function", "keep")

    def __init__(self, function: Callable[..., T], *arguments: object, keep: bool = False) -> None:
        self.function, self.arguments, self.keep = function, arguments, keep

    @staticmethod
    def of(value: Any) -> "Lazy[Any]":
        return Lazy(lambda: value)

    def get(self) -> T:
        value: T = force(self)[0] if self.arguments else self.function()
        return value


def force(*wanted: Lazy[Any]) -> list[Any]:
    """Compute shared parts once, without recursion, and drop each part after its last use."""
    uses = Counter(wanted)
    stack = list(uses)
    while stack:
        for part in _parts(stack.pop()):
            uses[part] += 1
            if uses[part] == 1:
                stack.append(part)

    values: dict[Lazy[Any], Any] = {}
    stack = list(wanted)
    while stack:
        lazy = stack.pop()
        if lazy in values or not uses[lazy]:
            continue
        parts = _parts(lazy)
        if missing := [part for part in parts if part not in values]:
            stack += [lazy, *reversed(missing)]
            continue
        values[lazy] = lazy.function(*(values[a] if isinstance(a, Lazy) else a for a in lazy.arguments))
        if lazy.keep:
            lazy.function, lazy.arguments = Lazy.of(values[lazy]).function, ()
        for part in parts:
            uses[part] -= 1
            if not uses[part]:
                del values[part]
    return [values[lazy] for lazy in wanted]


def _parts(lazy: Lazy[Any]) -> list[Lazy[Any]]:
    return [argument for argument in lazy.arguments if isinstance(argument, Lazy)]
