"""The patterns of the string formats that are enforced.

Where a format's standard allows more than Pydantic parses, such as a leap second, the pattern follows Pydantic.
"""

import re
import string
from typing import Final

_HEX: Final = "[0-9a-fA-F]"

_YEAR: Final = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR: Final = "(?:0[48]|[2468][048]|[13579][26])"
_DAY: Final = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE: Final = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK: Final = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME: Final = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_CLOCK})"
# The counts of digits keep a duration within the range of Python's `timedelta`.
_SECONDS: Final = r"\d{1,9}S"
_MINUTES: Final = rf"\d{{1,7}}M(?:{_SECONDS})?"
_HOURS: Final = rf"T(?:\d{{1,5}}H(?:{_MINUTES})?|{_MINUTES}|{_SECONDS})"
_DAYS: Final = r"\d{1,7}D"
_MONTHS: Final = rf"\d{{1,6}}M(?:{_DAYS})?"

_OCTET: Final = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4: Final = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_GROUP: Final = f"{_HEX}{{1,4}}"


def _groups(min_count: int, max_count: int) -> str:
    """Returns a pattern for that many groups of an IPv6 address, with colons between them."""
    if not max_count:
        return ""
    return f"(?:{_GROUP}(?::{_GROUP}){{{max(min_count - 1, 0)},{max_count - 1}}}){'' if min_count else '?'}"


def _ipv4_network(bits: int) -> str:
    """Returns a pattern for the networks with a prefix of `bits` bits. The bits after the prefix must be zero."""
    steps = (256 >> min(max(bits - 8 * index, 0), 8) for index in range(4))
    octets = (_OCTET if step == 1 else f"(?:{'|'.join(map(str, range(0, 256, step)))})" for step in steps)
    return r"\.".join(octets) + f"/{bits}"


def _ipv6_networks(count: int) -> str:
    """Like `_ipv4_network`, for addresses that have `count` groups, followed by `::` if that is less than eight."""
    zeros = "::" if count < 8 else ""
    # The prefix either ends inside the last group, or is long enough to cover that group.
    endings = [f"{_GROUP}{zeros}/(?:{'|'.join(map(str, range(16 * count, 129)))})"]
    for bits in range(1, 16):
        digits = "".join(f"{digit:x}{digit:X}" for digit in range(0, 16, 16 >> (bits % 4)))
        last = f"{_HEX}{{0,{bits // 4}}}[{digits}]{'0' * (3 - bits // 4)}"
        endings.append(f"{last}{zeros}/{16 * (count - 1) + bits}")
    return f"(?:{_GROUP}:){{{count - 1}}}(?:{'|'.join(endings)})"


# The byte ranges of a character in UTF-8 (RFC 3629). First bytes are split further than the RFC splits them, so that
# within each range, the high bits and the low bits that base64 separates vary independently.
_UTF8: Final = """
    00-7f  c2-c3,80-bf  c4-cf,80-bf  d0-df,80-bf  e0-e0,a0-bf,80-bf  e1-e3,80-bf,80-bf  e4-eb,80-bf,80-bf
    ec-ec,80-bf,80-bf  ed-ed,80-9f,80-bf  ee-ef,80-bf,80-bf  f0-f0,90-bf,80-bf,80-bf  f1-f3,80-bf,80-bf,80-bf
    f4-f4,80-8f,80-bf,80-bf
""".split()  # noqa: SIM905
_PADDING: Final = ("", "[AQgw]==", "[AEIMQUYcgkosw048]=")  # by the number of bytes in the last group


def _base64(symbols: str) -> str:
    """Returns a pattern for any bytes in base64. `symbols` are the last two of its 64 digits."""
    digit = f"[A-Za-z0-9{re.escape(symbols)}]"
    return f"(?:{digit}{{4}})*(?:{digit}{_PADDING[1]}|{digit}{{2}}{_PADDING[2]})?"


def _base64_character(ranges: str, offset: int, digits: str) -> str:
    """Returns a pattern for one entry of `_UTF8` that starts at this offset in a group of three bytes.

    A digit that two characters share belongs to the second, because the first one's low bits can have any value.
    """
    classes, carried = [], set(range(4**offset))
    for position, each in enumerate(ranges.split(","), offset):
        low, high = bytes.fromhex(each.replace("-", ""))
        num_low_bits = 2 * (position % 3 + 1)
        high_bits = {byte >> num_low_bits for byte in range(low, high + 1)}
        classes.append({before << (8 - num_low_bits) | bits for before in carried for bits in high_bits})
        carried = {byte % 2**num_low_bits for byte in range(low, high + 1)}
        if num_low_bits == 6:
            classes.append(carried)
            carried = {0}
    return "".join(f"[{_as_ranges(''.join(digits[value] for value in sorted(each)))}]" for each in classes)


def _as_ranges(members: str) -> str:
    """Shortens the members of a character class, for the runs of letters and digits that are complete."""
    members = re.escape(members)
    for run in (string.ascii_uppercase, string.ascii_lowercase, string.digits):
        members = members.replace(run, f"{run[0]}-{run[-1]}")
    return members


def _base64_text(symbols: str) -> str:
    """Like `_base64`, for bytes that are UTF-8."""
    digits = string.ascii_uppercase + string.ascii_lowercase + string.digits + symbols
    # This is an automaton whose state is the offset in a group of three bytes. State 3 is the end of the string.
    edges = {(offset, 3): padding for offset, padding in enumerate(_PADDING)}
    for source in range(3):
        for target in range(3):
            fitting = (each for each in _UTF8 if (source + len(each.split(","))) % 3 == target)
            edges[source, target] = f"(?:{'|'.join(_base64_character(each, source, digits) for each in fitting)})"
    for state in (2, 1):  # Each state is replaced with the paths that lead through it.
        for source in range(state):
            for target in (*range(state), 3):
                through = f"{edges[source, state]}{edges[state, state]}*{edges[state, target]}"
                edges[source, target] = f"(?:{edges[source, target]}|{through})"
    return f"{edges[0, 0]}*{edges[0, 3]}"


_IPV6: Final = f"(?:{_groups(8, 8)}|{'|'.join(f'{_groups(n, n)}::{_groups(0, 7 - n)}' for n in range(8))})"
_IPV4_INTERFACE: Final = rf"{_IPV4}(?:/(?:3[0-2]|[12]?\d))?"
_IPV6_INTERFACE: Final = rf"{_IPV6}(?:/(?:12[0-8]|1[01]\d|[1-9]?\d))?"
_IPV4_NETWORK: Final = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK: Final = "|".join(["::/0", *map(_ipv6_networks, range(1, 9))])

_LABEL: Final = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM: Final = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL: Final = rf"{_ATOM}(?:\.{_ATOM})*@(?:[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*\.)+[a-zA-Z]{{2,}}"

_URI_CHAR: Final = rf"(?:[\w.~!$&'()*+,;=:-]|%{_HEX}{{2}})"
_PATH_CHAR: Final = f"(?:{_URI_CHAR}|[@/])"
# A host whose last label starts with a digit would be parsed as an IPv4 address.
_HOST: Final = rf"(?:(?:[\w-]+\.)*[a-zA-Z][\w-]*|{_IPV4}|\[{_IPV6}\])"
_PORT: Final = r"(?::(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?"
_URI: Final = (
    rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?://(?:(?:{_URI_CHAR}+@)?{_HOST}{_PORT})?(?:/{_PATH_CHAR}*)?"
    rf"|/?(?:{_URI_CHAR}|@){_PATH_CHAR}*)(?:\?(?:{_PATH_CHAR}|\?)*)?(?:#(?:{_PATH_CHAR}|\?)*)?"
)

_STANDARD: Final = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(?:(?:\d{{1,6}}Y(?:{_MONTHS})?|{_MONTHS}|{_DAYS})(?:{_HOURS})?|{_HOURS}|\d{{1,7}}W)",
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
}
_FROM_LIBRARIES: Final = {
    # Pydantic's `Base64Str` and `Base64Bytes` have the same schema, and only text is valid for both.
    "base64": _base64_text("+/"),
    "base64url": _base64_text("-_"),
    # The normal form has these in place of a `contentEncoding`.
    "base64-bytes": _base64("+/"),
    "base64url-bytes": _base64("-_"),
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv4network": _IPV4_NETWORK,
    "ipv6interface": _IPV6_INTERFACE,
    "ipv6network": _IPV6_NETWORK,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "name-email": rf"{_EMAIL}|\w+(?: \w+)* <{_EMAIL}>",
}

FORMAT_PATTERNS: Final = {name: f"^(?:{pattern})$" for name, pattern in (_STANDARD | _FROM_LIBRARIES).items()}
FORMAT_PATTERNS["hostname"] = "^(?=.{1,253}$)" + FORMAT_PATTERNS["hostname"].removeprefix("^")
# No standard defines these, and libraries differ: Pydantic pads base64url, and Zod does not. If a schema gives a
# `pattern` beside one of them, that pattern is its definition.
LIBRARY_FORMATS: Final = frozenset(_FROM_LIBRARIES)
