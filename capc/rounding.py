"""How a privacy figure is printed."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal


def at_least(value: float, digits: int = 4) -> str:
    """Rounded up: a printed ε never flatters, and a printed σ can be used as it stands."""
    rounded = Context(prec=digits, rounding=ROUND_CEILING).plus(Decimal(repr(float(value))))
    return f"{float(rounded):.15g}"


def at_most(value: float, digits: int = 4) -> str:
    """Rounded down: an ε that is said to be left can be asked for as it stands."""
    rounded = Context(prec=digits, rounding=ROUND_FLOOR).plus(Decimal(repr(float(value))))
    return f"{float(rounded):.15g}"
