"""Looks inside a traced program."""

from jax.extend.core import jaxprs_in_params


def equations(jaxpr):
    """Every equation, with those that hold a jaxpr replaced by what is in it."""
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        yield from (e for nested in inner for e in equations(nested)) if inner else [equation]


def primitives(jaxpr):
    return [equation.primitive.name for equation in equations(jaxpr)]
