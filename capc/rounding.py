"""How a privacy figure is printed."""

from decimal import ROUND_CEILING, Context, Decimal


def at_least(value: float, digits: int = 4) -> str:
    """Rounded up: a printed ε never flatters, and a printed σ can be used as it stands."""
    rounded = Context(prec=digits, rounding=ROUND_CEILING).plus(Decimal(repr(float(value))))
    return f"{float(rounded):.15g}"
