"""Making text from files safe to print: a terminal would obey its control characters."""


def printable(text: str, keep: str = "") -> str:
    """Spell each unprintable character as Python does, apart from those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
