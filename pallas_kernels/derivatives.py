"""Giving a kernel the derivative of a plain JAX function, since a custom call has none."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

TOP_K_CHOICE = "top_k_choice"
"""Names what rematerialisation must keep: computed again, a near tie could fall the other way."""


def with_derivative_of(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """The values are always those of `fast`, so taking a gradient does not change a result."""
    both = jax.custom_jvp(fast)

    @functools.partial(both.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten(primals)
        every = enumerate(structure.flatten_up_to(tangents))
        moving = {index: dot for index, dot in every if not isinstance(dot, SymbolicZero)}

        def of_moving(own: dict[int, Any]) -> Any:
            return plain(*structure.unflatten(own.get(*each) for each in enumerate(leaves)))

        at = {index: leaves[index] for index in moving}
        return both(*primals), jax.jvp(of_moving, (at,), (moving,))[1]

    return both
