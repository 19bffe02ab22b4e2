"""A `format=` as a pattern. The codes mean what they do in Python's `strptime`, and %f reaches to nanoseconds."""

import re
from contextlib import suppress
from datetime import date, datetime

from replay.errors import SettingError

OFFSET = r"(?P<sign>[+-])(?P<offset_hours>[0-9]{1,2})(?::?(?P<offset_minutes>[0-9]{2}))?"

_CODE = re.compile(r"%[-_0]?(\.?[369]?f|[:#]*z|.?)|\s+|.", re.DOTALL)
# What C and polars add to Python's codes, and what Python's locale codes mean in the C locale.
_SHORT_FORMS = {"F": "%Y-%m-%d", "T": "%H:%M:%S", "X": "%H:%M:%S", "R": "%H:%M", "D": "%m/%d/%y", "x": "%m/%d/%y"}
_SHORT_FORMS |= {"c": "%a %b %d %H:%M:%S %Y", "r": "%I:%M:%S %p", "+": "%Y-%m-%dT%H:%M:%S%.f%z", "h": "%b"}
_SHORT_FORMS |= {"e": "%d", "k": "%H", "l": "%I", "P": "%p"}
_DATE_DIGITS = {"Y": 4, "G": 4, "y": 2, "m": 2, "d": 2, "j": 3, "U": 2, "W": 2, "V": 2, "w": 1, "u": 1}
_CLOCK_GROUPS = {"H": "hour", "I": "hour", "M": "minute", "S": "second"}
_DIGITS = _DATE_DIGITS | dict.fromkeys(_CLOCK_GROUPS, 2) | {"3f": 3, "6f": 6, "9f": 9, "f": 0}


class Format:
    """The pattern captures the fields of the clock by name. Those of the date are left to `strptime` itself."""

    def __init__(self, text: str) -> None:
        self.text = text
        plain = _CODE.sub(lambda token: _SHORT_FORMS.get(token[1], token[0]), text)
        tokens = [(token[1], token[0]) for token in _CODE.finditer(plain)]
        self.codes = [code for code, _ in tokens if code not in (None, "%")]
        self.date_codes = [code for code in self.codes if code in _DATE_DIGITS or code in ("a", "A", "b", "B")]
        self.tells_date = bool({"Y", "y", "G"} & set(self.codes))
        self.tells_time = bool(_CLOCK_GROUPS.keys() & set(self.codes))
        self.digits = sum(_DIGITS[code] for code in self.codes) if all(code in _DIGITS for code, _ in tokens) else None
        """If the format is all digits, how many it has, apart from those of %f."""
        if not (self.tells_date if self.date_codes else self.tells_time):
            raise SettingError(f"format={text!r} needs a year, or else a time of day alone, in the codes of strptime.")
        # Python reads 0930 as 09:03:00 under %H%M%S. Here a number next to another must have all its digits.
        is_number = [False, *(code in _DIGITS for code, _ in tokens)]
        self.pattern = "".join(
            self._pattern(code, literal, is_number[at] or self.digits is not None)
            for at, (code, literal) in enumerate(tokens)
        )
        try:
            re.compile(self.pattern)
        except re.error:
            raise SettingError(f"format={text!r} has a field twice. Leave one out.") from None

    def day(self, fields: str) -> date | None:
        """The date whose fields, joined by "|", are those of `date_codes`."""
        with suppress(ValueError):
            return datetime.strptime(fields, "|".join(f"%{code}" for code in self.date_codes)).date()
        return None

    def _pattern(self, code: str | None, literal: str, has_all_digits: bool) -> str:
        if code is None or code == "%":
            return r"\s+" if literal.isspace() else rf"\U{ord(literal[-1]):08x}"
        if code.endswith("f"):
            fraction = f"(?P<fraction>[0-9]{{{code.strip('.f') or '1,9'}}})"
            return rf"(?:\.{fraction})?" if code.startswith(".") else fraction
        if code in _DIGITS:
            least = _DIGITS[code] if has_all_digits or code in "YGy" else 1
            return f"(?P<{_CLOCK_GROUPS.get(code, 'date_' + code)}>[0-9]{{{least},{_DIGITS[code]}}})"
        if code in self.date_codes:
            return rf"(?P<date_{code}>[^\W\d]+)"
        if code.endswith("z"):
            return f"(?:(?P<utc>Z)|{OFFSET})"
        if code == "Z":
            return "(?:UTC|GMT)" if any(each.endswith("z") for each in self.codes) else "(?P<utc>UTC|GMT)"
        if code == "p":
            return "(?P<half>[AP])M" if "I" in self.codes else "[AP]M"
        raise SettingError(f"format={self.text!r} has {literal!r}, which is not a code of strptime.")
