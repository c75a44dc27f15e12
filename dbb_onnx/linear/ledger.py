"""The exact cost of changing how one tensor is computed, counting everything that it frees or revives."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dbb_onnx.algebra import Form, cost
from dbb_onnx.graph import Node, Tensor


class Price(NamedTuple):
    cost: float = 0.0
    nodes: int = 0
    filters: int = 0  # Convs, pools and matrix products
    weights: int = 0

    def plus(self, other: "Price", sign: int = 1) -> "Price":
        return Price(
            self.cost + sign * other.cost,
            self.nodes + sign * other.nodes,
            self.filters + sign * other.filters,
            self.weights + sign * other.weights,
        )

    @property
    def is_saving(self) -> bool:
        """Of a change. Many small operators can look cheaper than one large one, and seldom are."""
        return self.cost + 4 * cost.BYTE * max(0, self.weights) < 0 and self.nodes <= 0 and self.filters <= 0


@dataclass(slots=True, eq=False)
class Recipe:
    """One way to compute a tensor from `sources`."""

    sources: tuple[Tensor, ...]
    price: Price


@dataclass(slots=True, eq=False, kw_only=True)
class Option(Recipe):
    """A recipe with its form. It stands for the op of `tensor` applied to `parts`; a source has neither."""

    form: Form
    tensor: Tensor | None = None
    parts: tuple["Option", ...] = ()
    reach: int = 0  # how many ops it looks past, each as often as it is read
    passes: frozenset[str] = frozenset()
    through: Sequence[Node] = ()  # for a source that stands in for another tensor, the nodes that relate the two


class Ledger:
    def __init__(self, recipes: dict[Tensor, Recipe], pinned: Iterable[Tensor]) -> None:
        self.recipes = recipes
        self.uses = Counter(source for recipe in recipes.values() for source in recipe.sources)
        self.uses.update(pinned)

    def switch(self, tensor: Tensor, recipe: Recipe) -> Price:
        """Compute a tensor that is in use another way. Returns the change in the price of the whole graph."""
        old, self.recipes[tensor] = self.recipes[tensor], recipe
        # New uses first, so that the walk stops at once at everything the two recipes share.
        return self._count(recipe, +1).plus(self._count(old, -1), -1)

    def weigh(self, tensor: Tensor, recipe: Recipe) -> Price:
        old = self.recipes[tensor]
        change = self.switch(tensor, recipe)
        self.switch(tensor, old)
        return change

    def _count(self, recipe: Recipe, step: int) -> Price:
        total, pending = recipe.price, list(recipe.sources)
        while pending:
            source = pending.pop()
            self.uses[source] += step
            became_live, became_dead = step > 0 and self.uses[source] == 1, self.uses[source] == 0
            if (became_live or became_dead) and source in self.recipes:
                total = total.plus(self.recipes[source].price)
                pending += self.recipes[source].sources
        return total
