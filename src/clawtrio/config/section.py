"""What every section of the settings is made from."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
Ratio = Annotated[float, Meta(ge=0, le=1)]
Dollars = Annotated[float, Meta(ge=0)]
Names = tuple[str, ...]


class Section(Struct, frozen=True, rename="camel"):
    pass


class Switch(Section, frozen=True):
    enabled: bool = False


class OnSwitch(Section, frozen=True):
    enabled: bool = True
