"""Formats numbers for tables and charts."""


def format_number(value: float | None) -> str:
    """Formats a value with at least three digits, but no more than two decimals."""
    if value is None:
        return "n/a"
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:,.2f}"
