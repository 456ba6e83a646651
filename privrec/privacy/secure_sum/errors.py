"""The ways in which a secure sum refuses to go on."""

from privrec.core.errors import RunError


class ProtocolError(RunError):
    """A message is malformed, or answering it would weaken the guarantee."""


class TooFewSurvivorsError(RunError):
    """More clients dropped out than the round allows, so it releases nothing."""


class OutOfRangeError(RunError, ValueError):
    """A value cannot be encoded without clipping it or letting the sum wrap."""
