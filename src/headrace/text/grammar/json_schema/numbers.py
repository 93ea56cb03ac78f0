"""Combines the keywords that constrain a number into ranges that llguidance can follow."""

import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise
from typing import Final, NamedTuple

from headrace.text.grammar.budget import OBJECT_BYTES, is_simplifying, spend
from headrace.text.grammar.json_schema.cases import EXCLUDED, Case
from headrace.text.schemas import Schema

MAX_EXACT: Final = 2**53  # llguidance stores numbers as doubles, which hold every integer up to this one.

_MAX_INT64: Final = 2**63 - 1
_MAX_LISTED: Final = 16  # A range with at most this many values becomes an `enum`.
_MAX_DECIMALS: Final = 8  # of a `multipleOf`
# The lexer has a state for each remainder of a `multipleOf`, and must search these states if there are bounds too.
_MAX_REMAINDERS: Final = 10**8
_MAX_REMAINDERS_WITH_BOUNDS: Final = 1024


class _Bound(NamedTuple):
    value: Fraction
    is_exclusive: bool


class NumberRules:
    """The conditions that a case puts on a number, apart from `enum`."""

    def __init__(self, case: Case, is_integer: bool) -> None:
        self.is_exact = True
        self._is_integer = is_integer
        self._low = max(_bounds(case, "minimum", "exclusiveMinimum"), default=None)
        highs = _bounds(case, "maximum", "exclusiveMaximum")
        self._high = min(highs, key=lambda bound: (bound.value, not bound.is_exclusive), default=None)
        self._excluded = {
            _exact(value) for part in case for value in part.get(EXCLUDED, ()) if type(value) in (int, float)
        }
        steps = [_exact(part["multipleOf"]) for part in case if "multipleOf" in part] + [Fraction(1)] * is_integer
        numerators, denominators = [step.numerator for step in steps], [step.denominator for step in steps]
        spend(OBJECT_BYTES * len(self._excluded) + sum(each.bit_length() ** 2 for each in numerators))
        self._step = Fraction(math.lcm(*numerators), math.gcd(*denominators)) if steps else None

    def allows(self, number: float) -> bool:
        value = _exact(number)
        return self._is_within_bounds(value) and value not in self._excluded and not (self._step and value % self._step)

    def schemas(self) -> Iterator[Schema]:
        """Yields a schema for each range between the excluded values. Clears `is_exact` if one allows too much."""
        cuts = [_Bound(value, True) for value in sorted(filter(self._is_within_bounds, self._excluded))]
        for low, high in pairwise([self._low, *cuts, self._high]):
            spend(OBJECT_BYTES)
            if step := self._step:
                low, high = _nearest_multiple(low, step, 1), _nearest_multiple(high, step, -1)
            if low and high:
                width = high.value - low.value
                if width < 0 or (not width and (low.is_exclusive or high.is_exclusive)):
                    continue
                if step and width < step * _MAX_LISTED and max(-low.value, high.value) <= MAX_EXACT:
                    yield {"enum": [_plain(low.value + index * step) for index in range(width // step + 1)]}
                    continue
            yield self._range(low, high)

    def _is_within_bounds(self, value: Fraction) -> bool:
        low, high = self._low, self._high
        is_above = low is None or value > low.value or (value == low.value and not low.is_exclusive)
        return is_above and (high is None or value < high.value or (value == high.value and not high.is_exclusive))

    def _range(self, low: _Bound | None, high: _Bound | None) -> Schema:
        step = self._step
        is_integer = self._is_integer
        schema: Schema = {"type": "integer" if is_integer else "number"}
        if low and (limit := self._upper_limit(-low.value)) is not None:
            schema["exclusiveMinimum" if low.is_exclusive else "minimum"] = -limit
        if is_integer and high and high.value == _MAX_INT64:
            schema["maximum"] = _MAX_INT64  # No double equals it, but llguidance's conversion stops there.
        elif high and (limit := self._upper_limit(high.value)) is not None:
            schema["exclusiveMaximum" if high.is_exclusive else "maximum"] = limit
        if step and not (is_integer and step == 1):
            scaled = (step * 10**decimals for decimals in range(_MAX_DECIMALS + 1))
            remainders = next((each for each in scaled if each.denominator == 1), math.inf)
            if remainders > (_MAX_REMAINDERS_WITH_BOUNDS if low or high else _MAX_REMAINDERS) or is_simplifying():
                self.is_exact = False
            else:
                schema["multipleOf"] = _plain(step)
        return schema

    def _upper_limit(self, bound: Fraction) -> float | None:
        """Returns the upper bound that llguidance gets in place of `bound`, or None for no bound."""
        if abs(bound) <= MAX_EXACT:
            return _plain(bound)
        if self._is_integer and 0 < bound <= _MAX_INT64 + 1:
            integer = int(bound)
            return integer if float(integer) <= min(integer, _MAX_INT64) else int(math.nextafter(integer, 0))
        self.is_exact = False
        return None if bound > 0 else -MAX_EXACT


def _bounds(case: Case, inclusive: str, exclusive: str) -> list[_Bound]:
    return [
        _Bound(_exact(part[key]), key == exclusive) for part in case for key in (inclusive, exclusive) if key in part
    ]


def _nearest_multiple(bound: _Bound | None, step: Fraction, direction: int) -> _Bound | None:
    """Moves a bound inwards to the first allowed multiple. `direction` is 1 for a lower bound, and -1 for an upper."""
    if bound is None:
        return None
    steps = direction * bound.value / step
    return _Bound(direction * step * (math.floor(steps) + 1 if bound.is_exclusive else math.ceil(steps)), False)


def _exact(number: float) -> Fraction:
    """Returns the number as it was written, so that 0.1 is a tenth."""
    return Fraction(str(number))


def _plain(value: Fraction) -> float:
    return int(value) if value.denominator == 1 else float(value)
