"""What a simulation's clients share to save time. It changes no byte that any of them sends."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import islice

import numpy as np

from privrec.core.threads import has_spare_core
from privrec.privacy.secure_sum.crypto import WORTH_A_THREAD, Masks, apply_masks

#: The spare core works for the clients next in turn: for at least one, and up to this many words.
_WORDS_AHEAD = 2**19


class SharedWork:
    """Each result is filed under all that it follows from, so only the same question finds it."""

    def __init__(self) -> None:
        #: A pair's two keys, by the round and each side's index and public keys. Both arrive at the
        #: same, so the first leaves them here, and the second takes them.
        self.agreed: dict[tuple[bytes, frozenset[tuple[int, bytes]]], tuple[bytes, bytes]] = {}
        self._expected: dict[Masks, None] = {}
        self._begun: dict[tuple[Masks, int], Future[np.ndarray]] = {}

    def clear(self) -> None:
        """Forget a round's secrets."""
        self.agreed.clear()
        self._expected.clear()
        for each in self._begun.values():
            each.cancel()
        self._begun.clear()

    def meanwhile(self, agree: Callable[[], list[bytes]]) -> Callable[[], list[bytes]]:
        """Begins the call on a spare core, if there is one. Returns what gives its result."""
        return self._thread.submit(agree).result if has_spare_core() else agree

    def expect(self, masks: Masks) -> None:
        """A client will need these, unless it or a neighbour drops out."""
        self._expected[masks] = None

    def masked(self, vector: np.ndarray, masks: Masks) -> np.ndarray:
        """A copy with these masks. A spare core goes on to add up those that are expected next."""
        size = len(vector)
        self._expected.pop(masks, None)
        begun = self._begun.pop((masks, size), None)
        if size * masks.count >= WORTH_A_THREAD and has_spare_core():
            room = max(max(_WORDS_AHEAD // size, 1) - len(self._begun), 0)
            self._begin(list(islice(self._expected, room)), size)
        if begun is None or begun.cancel():
            apply_masks(masked := vector.copy(), masks)
            return masked
        masked = begun.result()
        masked += vector
        return masked

    def _begin(self, chosen: Sequence[Masks], size: int) -> None:
        for masks in chosen:
            del self._expected[masks]
            self._begun[masks, size] = self._thread.submit(masks.total, size)

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        """It ends when this object is dropped."""
        return ThreadPoolExecutor(1)
