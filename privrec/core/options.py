"""The base of every group of settings: frozen, strict, and plain about mistakes."""

import difflib
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from privrec.core.errors import InputError


class Options(BaseModel):
    """A frozen group of settings. A wrong name or value raises `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError("; ".join(map(self._explain, error.errors()))) from None

    #: How the user spells a field of this group, for messages.
    spelling: ClassVar[str] = "--set options.{name}"

    @classmethod
    def spell(cls, name: str) -> str:
        return cls.spelling.format(name=name, flag=name.replace("_", "-"))

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{**self.model_dump(exclude_unset=True), **changes})

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            known = sorted(cls.model_fields)
            close = difflib.get_close_matches(name, known, n=1)
            hint = (
                f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known) or 'none'}"
            )
            return f"there is no setting {name!r} ({hint})"
        return f"{cls.spell(name)} is {problem['input']!r}: {message[0].lower()}{message[1:]}"


class Flags(Options):
    """Settings that each have a flag of their own."""

    spelling: ClassVar[str] = "--{flag}"
