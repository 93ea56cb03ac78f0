"""Ordinary Pydantic field types, by name."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import BaseModel, Discriminator, Field, StringConstraints, Tag


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Point(NamedTuple):
    x: int
    y: int = 0


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["black"] = "black"


class Tabby(BaseModel):
    kind: Literal["cat"] = "cat"
    coat: Literal["tabby"] = "tabby"


class Dog(BaseModel):
    kind: Literal["dog", "wolf"]
    friend: "Dog | None" = Field(None, description="A recursive reference with a sibling.")


def text(**constraints):
    return Annotated[str, StringConstraints(**constraints)]


NAMED = """
    AnyUrl AnyHttpUrl HttpUrl AwareDatetime Base64Bytes Base64Str Base64UrlStr ByteSize FiniteFloat IPvAnyAddress
    IPvAnyInterface IPvAnyNetwork JsonValue NegativeFloat PositiveInt SecretStr StrictBool UUID1 UUID4 UUID7
""".split()  # noqa: SIM905
STANDARD = [
    *(Any, bytes, complex, float, dict, list, Colour, Level, Point, Dog, re.Pattern, uuid.UUID, pathlib.Path),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, decimal.Decimal, fractions.Fraction),
    *(ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network),
    *(ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network),
]
TYPES = {
    **{name: getattr(pydantic, name) for name in NAMED},
    **{each.__name__: each for each in STANDARD},
    "set[str]": set[str],
    "frozenset[int]": frozenset[int],
    "set[Enum]": set[Colour],
    "two of set[Literal]": Annotated[set[Literal[1, 2, 3, None]], Field(min_length=2, max_length=2)],
    "dict[Enum, int]": dict[Colour, int],
    "dict[IntEnum, bool]": dict[Level, bool],
    "dict[Literal, int]": Annotated[dict[Literal["a", "b", "c"], int], Field(min_length=2)],
    "dict[UUID, int]": dict[uuid.UUID, int],
    "dict[date, int]": dict[datetime.date, int],
    "dict[int, int]": dict[int, int],
    "dict[pattern, int]": dict[text(pattern="^x_", max_length=5), int],
    "dict[short, int]": dict[text(min_length=1, max_length=3), int],
    "Counter": collections.Counter[str],
    "deque": collections.deque[int],
    "tuple": tuple[int, str],
    "empty tuple": tuple[()],
    "price": Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
    "bounded decimal": Annotated[decimal.Decimal, Field(ge=0)],
    "step": Annotated[float, Field(multiple_of=0.25, ge=0, lt=10)],
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "uint64": Annotated[int, Field(ge=0, lt=2**64)],
    "huge float": Annotated[float, Field(gt=1e-30, lt=1e300)],
    "boundary": text(pattern=r"\bcat\b"),
    "word": text(pattern=r"^\w+\s\S$"),
    "lookahead": text(pattern=re.compile(r"^(?=.*[A-Z])(?!.*\s).{4,8}$")),
    "Json": pydantic.Json[list[int]],
    "union": Annotated[Cat | Dog, Field(discriminator="kind")] | None,
    "nested union": Annotated[Annotated[Cat | Tabby, Field(discriminator="coat")] | Dog, Field(discriminator="kind")],
    "callable union": Annotated[
        Annotated[int, Tag("int")] | Annotated[Dog, Tag("dict")], Discriminator(lambda value: type(value).__name__)
    ],
}
