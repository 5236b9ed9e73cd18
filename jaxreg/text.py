"""Showing names that came from the user's data."""


def printable(text: str) -> str:
    """The text with control characters spelt out, so that they cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
