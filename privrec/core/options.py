"""The base of every group of settings: frozen, strict, and plain about mistakes."""

import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from privrec.core.errors import InputError
from privrec.core.given_classes import GivenClass, name_of
from privrec.core.numbers import plain_number
from privrec.core.plugins import holding_class

Group = TypeVar("Group", bound="Options")
#: Lets a field of text take a `Path`.
FROM_PATH = BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)


class Tag(Enum):
    """What kind of setting a field is. Every list of settings is derived from these."""

    #: May name a file. The file may move, as a digest of its content stands for it.
    PATH = auto()
    #: A path whose spelling is hashed into the noise too, so a resumed run keeps the stored one.
    HASHED = auto()
    #: Says where a run computes, and leaves its model as it is, but for rounding.
    ENGINE = auto()
    #: Of those, one that changes not even the rounding of a run on one thread.
    MACHINE = auto()
    #: Changes what is measured, and leaves the trained model as it is.
    EVALUATION = auto()
    #: With the data and its split, defines the task: metrics compare only where these agree.
    PROTOCOL = auto()
    #: Shows in the guarantee that a run states: its mechanism, unit, ε or δ.
    GUARANTEE = auto()
    #: Sets the clients' ε. A run takes at most one.
    BUDGET = auto()
    #: Says how many clients of a secure sum may fail it.
    SECURE_SUM = auto()
    #: Says where a release is charged, or up to what. It leaves the model as it is.
    LEDGER = auto()
    #: A flag for the model's option of the same name.
    MODEL_OPTION = auto()
    SERVER_OPTIMISER = auto()
    #: Says how to read the item file, and nothing else.
    ITEM_FILE = auto()
    #: Says how to read data, and the server of a deployment needs it too.
    PUBLIC = auto()
    #: In a deployment it is each node owner's to set, as are the other settings about data.
    OWNER = auto()
    #: Says how to read data, but a node of a deployment refuses it.
    SIMULATION_ONLY = auto()


@dataclass(frozen=True)
class Formerly:
    """Marks a field whose default differs from what stored runs did. They keep `value`."""

    value: object


def plain(values: Any) -> Any:
    """Nested settings as a file would give them: lists, Python's numbers, and names for classes."""
    return _each(values, lambda v: name_of(v) if isinstance(v, type) else plain_number(v))


def _each(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {plain_number(key): _each(each, convert) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_each(each, convert) for each in value)
    is_array = hasattr(type(value), "tolist") and getattr(value, "ndim", 0) > 0
    if is_array or isinstance(value, range):
        return [_each(each, convert) for each in value]
    return convert(value)


class Options(BaseModel):
    """A frozen group of settings. A wrong name or value raises `InputError`."""

    # A command imports dozens of groups, and needs the validators of few.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **keywords: Any) -> None:
        # A notebook's class travels by value, which only a built one survives.
        if not cls.__module__.startswith("privrec."):
            cls.model_rebuild(raise_errors=False)

    def __init__(self, **values: Any) -> None:
        values = plain(values)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError("; ".join(map(self._explain, error.errors()))) from None
        for name, value in values.items():
            if isinstance(value, GivenClass) and self.__dict__.get(name) == value:
                self.__dict__[name] = value  # pydantic made bare text of it

    #: How the user spells a field of this group, for messages.
    spelling: ClassVar[str] = "--set options.{name}"

    @classmethod
    def spell(cls, name: str) -> str:
        return cls.spelling.format(name=name, flag=name.replace("_", "-"))

    @classmethod
    def tagged(cls, *tags: Tag) -> list[str]:
        """The names of the fields that have any of these tags."""
        fields = cls.model_fields.items()
        return [name for name, field in fields if any(tag in field.metadata for tag in tags)]

    @classmethod
    def former_defaults(cls) -> dict[str, Any]:
        """The value of each field that is marked `Formerly`."""
        marks = ((name, mark) for name, f in cls.model_fields.items() for mark in f.metadata)
        return {name: mark.value for name, mark in marks if isinstance(mark, Formerly)}

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """Settings from a file of privrec's, which may be older than a field or its default."""
        return cls(**{**cls.former_defaults(), **values})

    def to_stored(self) -> dict[str, Any]:
        """The stated values, and those that `from_stored` would otherwise mistake."""
        return self.model_dump(
            mode="json", include={*self.model_fields_set, *self.former_defaults()}
        )

    def changed(self) -> list[str]:
        """The names of the fields that differ from their defaults."""
        fields = type(self).model_fields.items()
        return [name for name, field in fields if getattr(self, name) != field.default]

    def only(self, group: type[Group]) -> Group:
        """One group of these settings, for a part that needs no others."""
        return group(**{name: getattr(self, name) for name in group.model_fields})

    def holding_classes(self) -> Self:
        """A copy in which a name such as `__main__:Mine` holds the class that it stands for now."""
        copy = self.model_copy()
        copy.__dict__.update(_each(vars(self), holding_class))
        return copy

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
        if problem["type"] == "string_type" and name in (
            "model",
            "strategy",
            "sampler",
            "weighting",
        ):
            message = "give a name, or a class and not an instance of it"
        return f"{cls.spell(name)} is {problem['input']!r}: {message[0].lower()}{message[1:]}"


class Flags(Options):
    """Settings that each have a flag of their own."""

    spelling: ClassVar[str] = "--{flag}"
