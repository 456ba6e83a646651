"""The stages of a round, and how their fields are laid out in bytes.

| Stage  | Request              | Reply                       |
|--------|----------------------|-----------------------------|
| keys   | round                | keys, commitment            |
| shares | alive, keys          | boxes                       |
| input  | alive, boxes         | masked                      |
| unmask | alive                | seed, owners, shares        |

`alive` and `owners` are sets of seats. A field with one record for each neighbour holds the
records end to end, in order of seat.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from privrec.privacy.secure_sum.errors import ProtocolError

Payload = dict[str, bytes]

KEYS_STAGE = "keys"
SHARES_STAGE = "shares"
INPUT_STAGE = "input"
UNMASK_STAGE = "unmask"
STAGES = (KEYS_STAGE, SHARES_STAGE, INPUT_STAGE, UNMASK_STAGE)


def read_field(payload: Payload, name: str, size: int) -> bytes:
    """The field `name`, which must be exactly `size` bytes long."""
    value = payload.get(name)
    if not isinstance(value, bytes) or len(value) != size:
        raise ProtocolError(f"The field '{name}' is missing or is not {size} bytes long.")
    return value


def read_records(payload: Payload, name: str, seats: Sequence[int], size: int) -> dict[int, bytes]:
    """The field `name`, cut into one record of `size` bytes for each of `seats`."""
    value = read_field(payload, name, len(seats) * size)
    return {seat: value[i * size : (i + 1) * size] for i, seat in enumerate(seats)}


@dataclass(frozen=True)
class Seats:
    """A set of seats as a bitmap, cheap enough to tell every client about all the others."""

    bits: int

    @classmethod
    def of(cls, seats: Iterable[int]) -> Self:
        return cls(sum(1 << seat for seat in set(seats)))

    @classmethod
    def read(cls, payload: Payload, name: str, count: int) -> Self:
        """The field `name` of a round with `count` seats."""
        return cls(int.from_bytes(read_field(payload, name, (count + 7) // 8), "little"))

    def to_bytes(self, count: int) -> bytes:
        return self.bits.to_bytes((count + 7) // 8, "little")

    def __contains__(self, seat: int) -> bool:
        return bool(self.bits >> seat & 1)

    def __len__(self) -> int:
        return self.bits.bit_count()

    def __le__(self, other: "Seats") -> bool:
        return not self.bits & ~other.bits
