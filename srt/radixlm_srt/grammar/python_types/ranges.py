"""Patterns for the texts that lie on one side of a bound: decimal numbers, dates and times.

Each assumes that another pattern holds the text to its shape, and checks only the order.
"""

import re
from decimal import Decimal

NOTHING = "#"  # No number or date has it.


def not_below(bound: str, inclusive: bool = True) -> str:
    """Texts that are laid out like the bound, up to a fraction of any length, and lie above it."""
    pattern = ".*" if inclusive else ".*[1-9].*"
    for char in reversed(bound):
        pattern = _literal(char) + pattern
        if char in "012345678":
            pattern = f"([{int(char) + 1}-9].*|{pattern})"
    return pattern


def not_above(bound: str, inclusive: bool = True) -> str:
    """The other side. In both, a fraction in the bound must not end in 0."""
    pattern = r"\.?0*" if inclusive else NOTHING
    for char in reversed(bound):
        pattern = _literal(char) + pattern
        if char in "123456789":
            pattern = f"[0-{int(char) - 1}].*|{pattern}"
        pattern = f"({pattern})?"  # A text that ends here lacks the rest of the fraction.
    return pattern


def number_bound(name: str, bound: Decimal, before: str = "", after: str = "") -> list[str]:
    """Patterns for the numbers that meet gt, ge, lt or le.

    ``before`` stands between a number's sign and its digits, and ``after`` follows them.
    """
    inclusive = name in ("ge", "le")
    is_lower = name in ("gt", "ge")
    toward, away = ("", "-") if is_lower else ("-", "")  # the signs on either side of zero
    digits = _digits(bound)
    whole = len(digits.partition(".")[0])

    if bound == 0 or (bound > 0) == is_lower:  # The numbers must keep away from zero.
        long_enough = rf"{toward}{before}\d{{{whole}}}.*"
        longer = rf"\d{{{whole + 1}}}.*"
        far = f"{toward}{before}({longer}|{not_below(digits, inclusive)}){after}"
        if bound == 0 and inclusive:
            return [rf"{far}|{before}0(\.0*)?{after}"]
        return [far, long_enough] if whole > 1 else [far]

    any_toward = f"{toward}{before}\\d.*"
    short_enough = rf"{away}{before}\d{{1,{whole}}}(\.\d*)?{after}"
    near = not_above(digits, inclusive)
    if whole > 1:
        near = rf"\d{{1,{whole - 1}}}(\.\d*)?|{near}"
    return [f"{any_toward}|{away}{before}({near}){after}", f"{any_toward}|{short_enough}"]


def _digits(number: Decimal) -> str:
    """A number without its sign, an exponent or needless zeros."""
    text = f"{number.copy_abs():f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _literal(char: str) -> str:
    return re.escape(char) if char == "." else char
