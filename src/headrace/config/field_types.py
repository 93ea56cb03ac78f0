"""Annotations for the fields of settings: bounded numbers, and `flag`, which describes a launch flag."""

from typing import Annotated

from msgspec import Meta

Positive = Annotated[int, Meta(ge=1)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Size = Annotated[float, Meta(ge=0, le=1e6)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]


def flag(group: str, description: str, *aliases: str, secret: bool = False, from_file: bool = False) -> Meta:
    """Returns the annotation that makes a field a launch flag, listed under `group` in `--help`.

    A value in parentheses at the end of `description` says what happens if the flag is not given. The value of a
    `secret` flag is never shown. With `from_file`, the value may also be the path of a YAML file.
    """
    extra = {"group": group, "aliases": aliases, "secret": secret, "from_file": from_file}
    return Meta(description=description, extra=extra)
