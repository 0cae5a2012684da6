"""What it costs to change a record that has no id."""

from functools import cache

from capc.privacy.accounting import epsilon_for, rho_for

# `rho_for` is right to nine digits, from below.
_ROUNDING = 1 + 1e-8


@cache
def epsilon_at_four_rho(epsilon: float, delta: float) -> float:
    """The record leaves one teacher and joins another. Twice the sway costs four times the ρ of `epsilon`."""
    return epsilon and epsilon_for(4 * rho_for(epsilon, delta) * _ROUNDING, delta)
