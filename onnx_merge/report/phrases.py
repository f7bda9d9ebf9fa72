"""Small pieces of wording: capitals, counts and percentages."""

LEAST_SHOWN = 0.001  # the smallest share that one decimal of a percentage shows


def capitalised(text: str) -> str:
    """Make the first letter a capital. Unlike `str.capitalize`, this leaves the others as they are."""
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, such as "1 sample" or "2,500 samples"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def percentage(share: float) -> str:
    """Write a share as a percentage. A few samples among many are never rounded to none, or to all."""
    if 0 < share < 1:
        return f"{min(max(share, LEAST_SHOWN), 1 - LEAST_SHOWN):.1%}"
    return f"{share:.0%}"


def share_of_spread(error: float) -> str:
    """Write an error as a percentage, with no more digits than a reader needs."""
    if error < LEAST_SHOWN:
        return f"less than {LEAST_SHOWN:.1%}"
    return f"{error:.1%}" if error < 0.1 else f"{error:,.0%}"
