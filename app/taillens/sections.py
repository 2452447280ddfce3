"""The building blocks of the TOML file's sections."""

from typing import Annotated

from msgspec import Meta, Struct

Port = Annotated[int, Meta(ge=0, le=65535)]  # 0 picks a free one
Positive = Annotated[int, Meta(gt=0)]
Seconds = Annotated[float, Meta(ge=0.05, le=3600)]


class Section(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass
