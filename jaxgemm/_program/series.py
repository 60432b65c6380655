"""A short list of Ops that read each other's results, and so may share a call."""

from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np

from jaxgemm._arrays.node import Node, Tree, static, typed
from jaxgemm._program.op import Op, Outputs, Run
from jaxgemm._spec.axes import Labels

# A chain with a norm gains less as the rows grow, and by this many only about 1%.
MOST_ROWS = 16


class Earlier(Node):
    """Stands for one array of an earlier link's result, perhaps in another shape."""

    link: int = static()
    leaf: int = static()
    shape: tuple[int, ...] = static()
    dtype: np.dtype = static()

    @classmethod
    def results(cls, link: int, outputs: Outputs) -> Outputs:
        leaves, tree = jax.tree.flatten(outputs)
        return jax.tree.unflatten(
            tree, [cls(link, i, x.shape, x.dtype) for i, x in enumerate(leaves)]
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)


def is_earlier(x: object) -> bool:
    return isinstance(x, Earlier)


def filled(tree: Tree, array: Callable[[Earlier], jax.Array]) -> Tree:
    return jax.tree.map(lambda x: array(x) if is_earlier(x) else x, tree, is_leaf=is_earlier)


class Series(Op[Outputs]):
    """Its links run in order. Each has an Earlier for any operand that another one gives."""

    title = "chain"

    links: tuple[Op[Outputs], ...]
    results: Sequence[Earlier]

    @property
    def series(self) -> Self:
        return self

    @property
    def outputs(self) -> Outputs:
        return tuple(typed(x.shape, x.dtype) for x in self.results)

    def expand(self, run: Run) -> Outputs:
        made: list[list[jax.Array]] = []

        def array(x: Earlier) -> jax.Array:
            return made[x.link][x.leaf].reshape(x.shape)

        for link in self.links:
            made.append(jax.tree.leaves(run(filled(link, array))))
        return tuple(map(array, self.results))

    def untransposed(self, operand: object, order: Labels) -> Self | None:
        changed = [link.untransposed(operand, order) for link in self.links]
        links = tuple(new or old for new, old in zip(changed, self.links, strict=True))
        return self.replace(links=links) if any(changed) else None
