"""Formats numbers for tables and charts."""


def format_number(value: float | None) -> str:
    """Formats a value with at least three digits, but no more than two decimals."""
    if value is None:
        return "n/a"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
