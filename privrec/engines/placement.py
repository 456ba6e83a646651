"""Which GPU each client is pinned to."""

import re
from collections.abc import Callable

from privrec.core.errors import InputError

_NUMBER = r"\s*\d{1,9}\s*"


def pin_clients(spec: str, clients: int, count_gpus: Callable[[], int]) -> list[int | None]:
    """Each client's GPU, or None for the CPU, from the value of `--gpus`."""
    pins = parse_pins(spec, clients)
    if pins is None:
        available = count_gpus()
        return [client % available if available else None for client in range(clients)]
    highest = max((gpu for gpu in pins if gpu is not None), default=None)
    if highest is not None and highest >= (available := count_gpus()):
        raise InputError(
            f"--gpus {spec} names GPU {highest}, but {available} are available: "
            "use --gpus auto, or number them from 0"
        )
    return pins


def parse_pins(spec: str, clients: int) -> list[int | None] | None:
    """None for `auto`. A client that a map leaves out runs on the CPU."""
    if spec in ("auto", "none"):
        return None if spec == "auto" else [None] * clients
    words = spec.split(",")
    if all(re.fullmatch(_NUMBER, word) for word in words):
        return [int(words[client % len(words)]) for client in range(clients)]
    if not all(re.fullmatch(f"{_NUMBER}:{_NUMBER}", word) for word in words):
        raise InputError(
            f"--gpus {spec!r} must be auto, none, GPUs such as 0,1, or client:GPU pairs "
            "such as 0:1,1:0"
        )
    pins = {int(client): int(gpu) for client, gpu in (word.split(":") for word in words)}
    if len(pins) < len(words) or max(pins) >= clients:
        raise InputError(
            f"--gpus {spec} must name each client at most once, from 0 to {clients - 1}"
        )
    return [pins.get(client) for client in range(clients)]
