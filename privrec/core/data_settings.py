"""Settings that say which ratings to read, and how to filter, split and shard them."""

from typing import ClassVar, Literal

from pydantic import Field

from privrec.core.options import Options


class ReadSettings(Options):
    """What to read and keep. Each field is also a flag; its description is the help text."""

    spelling: ClassVar[str] = "--{flag}"

    data: str = Field(
        "synthetic", description="A ratings file, archive or folder, or a set's name."
    )
    items: str | None = Field(None, description="An item file: the catalogue and its features.")
    min_rating: float | None = Field(None, description="Drop ratings below this.")
    min_count: int = Field(
        0, ge=0, description="Drop items, then users, with fewer ratings than this, once."
    )


class DataSettings(ReadSettings):
    """What to read, and how to split it and deal it out to clients."""

    split: Literal["random"] = Field("random", description="How to split each user's history.")
    sharding: Literal["even", "size", "taste"] = Field(
        "even", description="Deal users to clients evenly, or skewed in size or in taste."
    )
