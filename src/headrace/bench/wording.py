"""Makes numbers, and text from elsewhere, fit to show."""


def figure(value: float | None) -> str:
    """At least three digits, or two decimals."""
    if value is None:
        return "n/a"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def printable(text: str) -> str:
    """XML cannot hold control characters, and a terminal would obey them."""
    return "".join(letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in text)
