"""When two class names differ only in form."""

import re
import unicodedata
from functools import lru_cache

from warpedit.limits import MAX_CLASSES

_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_AS_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: ord("-")}  # full width, and the minus sign
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,](?!000$)0+")  # 1.000 may be a thousand
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_ACCENTS_AND_PUNCTUATION = re.compile(r"""[\u0300-\u036f\u2010-\u201f\s_.,;:!?'"/&()\[\]-]""")


@lru_cache(maxsize=2 * MAX_CLASSES)
def plain_form(name: str) -> str:
    """The name without what no one means as a difference. Names with one plain form are one class.

    That is spacing, width, invisible characters, a closing full stop or comma, and the `.0` of a whole number.
    """
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", name))
    text = " ".join(text.translate(_AS_ASCII).split())
    text = text.rstrip(" .,;:。") or text
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


@lru_cache(maxsize=2 * MAX_CLASSES)
def loose_form(name: str) -> str:
    """The name without what is seldom meant as a difference. Classes with one loose form deserve a warning.

    That is case, accents, separators, a plural `s` and leading zeros, which `a` and `A` or `007` and `7` may mean.
    """
    text = plain_form(name)
    if (number := number_in(text)) is not None:
        return repr(number)
    letters = _ACCENTS_AND_PUNCTUATION.sub("", unicodedata.normalize("NFKD", text.casefold()))
    return (letters.removesuffix("s") if len(letters) > 3 else letters) or text


def number_in(name: str) -> float | None:
    """The value of a name that is a number."""
    text = plain_form(name)
    return float(text) if _NUMBER.fullmatch(text) else None
