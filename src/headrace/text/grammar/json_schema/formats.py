"""The patterns of the string formats that are enforced.

Where a format's standard allows more than Pydantic parses, such as a leap second, the pattern follows Pydantic.
"""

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


def _base64(alphabet: str) -> str:
    return f"(?:{alphabet}{{4}})*(?:{alphabet}[AQgw]==|{alphabet}{{2}}[AEIMQUYcgkosw048]=)?"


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
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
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
# No standard defines these, and libraries differ: Pydantic pads base64url, and Zod does not. If a schema gives a
# `pattern` beside one of them, that pattern is its definition.
LIBRARY_FORMATS: Final = frozenset(_FROM_LIBRARIES)
