"""Rematerialisation policies that know these products."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from jaxgemm._api.blocked_axis import users_level
from jaxgemm._primitives import experts, grouped, product
from jaxgemm._primitives.define import first_sharding, op_of
from jaxgemm._program.product import Chain, Product
from jaxgemm._spec.axes import grouped_axes
from jaxgemm._spec.jax_probes import uses_remat3

PRODUCTS = {
    x.primitive for x in (product.plain, product.block, grouped.operation, experts.operation)
}


def dots_saveable(primitive: Primitive, *args: object, **params: object) -> bool:
    """A policy for `jax.checkpoint`: saves the results of jaxgemm's products, and of JAX's own.

    Pass the function itself as `policy`. JAX calls it for each operation.

    Args:
        primitive: The operation's primitive.
        *args: The types of its operands.
        **params: Its parameters.

    Returns:
        Whether the operation's result may be saved for the backward pass.

    Examples:
        >>> def loss(w):
        ...     return jnp.square(jaxgemm.matmul(jnp.ones((1, 2)), w)).sum()
        >>> jax.grad(jax.checkpoint(loss, policy=jaxgemm.dots_saveable))(jnp.ones(2))
        Array([4., 4.], dtype=float32)
    """
    is_jaxs_own = jax.checkpoint_policies.dots_saveable(primitive, *args, **params)
    return is_jaxs_own or primitive in PRODUCTS


def remat_policy(policy: Callable[..., bool]) -> Callable[..., bool]:
    """A policy for `jax.checkpoint` that treats jaxgemm's products as `policy` does `dot_general`.

    A grouped product counts as one with a batch axis.

    Args:
        policy: One of `jax.checkpoint_policies`, or a function like them.

    Returns:
        The new policy. Under `jax_remat3`, JAX asks no policy about jaxgemm's products, so this
            is `policy` itself, with a warning if that saves products.

    Raises:
        TypeError: If `policy` is no function.

    Examples:
        >>> def loss(w):
        ...     return jnp.square(jaxgemm.matmul(jnp.ones((1, 2)), w)).sum()
        >>> policy = jaxgemm.remat_policy(jax.checkpoint_policies.dots_with_no_batch_dims_saveable)
        >>> jax.grad(jax.checkpoint(loss, policy=policy))(jnp.ones(2))
        Array([4., 4.], dtype=float32)
    """
    if not callable(policy):
        raise TypeError(f"`policy` must be one of `jax.checkpoint_policies`, not {policy!r}.")
    if not uses_remat3():
        return _SeeingProducts(policy)
    if policy(lax.dot_general_p, dimension_numbers=(((1,), (0,)), ((), ()))) is True:
        warnings.warn(
            "Under `jax_remat3`, JAX asks no policy about jaxgemm's products, so they may be "
            "recomputed. To save one, use `checkpoint_name` and a policy of names.",
            stacklevel=users_level(),
        )
    return policy


@dataclasses.dataclass(frozen=True)
class _SeeingProducts:
    """Not a closure, so that a model that holds one still pickles."""

    policy: Callable[..., bool]

    def __repr__(self) -> str:
        return f"jaxgemm.remat_policy({self.policy!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return remat_policy, (self.policy,)

    def __call__(self, primitive: Primitive, *avals: Any, **params: Any) -> Any:
        if primitive not in PRODUCTS:
            return self.policy(primitive, *avals, **params)
        op = op_of(avals, **params)
        op = op.then.replace(inputs=avals[:1]) if isinstance(op, Chain) else op
        operands = (op.lhs, op.rhs) if isinstance(op, Product) else avals[:2]
        return self.policy(
            lax.dot_general_p,
            *(jax.tree.leaves(x)[0].update(shape=x.shape) for x in operands),
            dimension_numbers=getattr(op, "axes", grouped_axes(False)).dimension_numbers(),
            precision=getattr(op, "precision", None),
            preferred_element_type=getattr(op, "dtype", None),
            out_sharding=first_sharding(params["out_sharding"]),
        )
