"""Makes numbers fit to show."""


def figure(value: float | None) -> str:
    """At least three digits, or two decimals."""
    if value is None:
        return "n/a"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
