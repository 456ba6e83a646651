"""The settings that say how a model is judged."""

import re
from typing import Any, Literal, NamedTuple

from pydantic import Field, field_validator

from privrec.core.errors import InputError
from privrec.core.options import Flags

#: These change what is measured, and leave the trained model as it is.
ONLY_FOR_JUDGING = ("top_k", "sampled", "evaluate_users", "rerank", "rerank_strength", "curve")


class SampledProtocol(NamedTuple):
    #: Whether one held-back item is ranked, or all.
    one: bool
    negatives: int

    @property
    def name(self) -> str:
        return f"{'one' if self.one else 'all'}+{self.negatives}"


class RerankSettings(Flags):
    rerank: Literal["none", "genre", "popularity"] = Field(
        "none", description="Calibrate each list to its user's history, on the device."
    )
    rerank_strength: float = Field(0.2, ge=0, le=1, description="Calibration's weight in a list.")

    def overridden(self, rerank: str | None, strength: float | None) -> "RerankSettings":
        """These settings, with a caller's choices for one list where any are given."""
        chosen = RerankSettings(
            rerank=self.rerank if rerank is None else rerank,
            rerank_strength=self.rerank_strength if strength is None else strength,
        )
        if strength is not None and chosen.rerank == "none":
            raise InputError("--rerank-strength needs --rerank genre or --rerank popularity")
        return chosen


class EvaluationSettings(RerankSettings):
    top_k: int = Field(10, ge=1, le=10_000, description="The length of each list that is judged.")
    evaluate_on: Literal["test", "valid"] = Field("test", description="Tune on valid only.")
    sampled: str | None = Field(
        None, description="Also rank among sampled negatives: all+100, one+99, or a list of these."
    )
    evaluate_users: int | None = Field(None, ge=1, description="Judge a sample of this many users.")
    curve: bool = Field(False, description="Record validation accuracy after each round.")
    holdout: float = Field(
        0, ge=0, lt=1, description="The share of users kept out of training, for privrec attack."
    )
    seed: int | None = Field(
        None, ge=0, description="Make the noise repeatable. The model is then not for release."
    )
    public_seed: int | None = Field(
        None, ge=0, description="Seeds splits, initial values and sampling; else --seed, else 0."
    )

    @field_validator("sampled", mode="before")
    @classmethod
    def _sampled_in_one_spelling(cls, value: Any) -> Any:
        if value is None:
            return None
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return ",".join(protocol.name for protocol in _protocols(text))

    @property
    def sampled_protocols(self) -> list[SampledProtocol]:
        return [] if self.sampled is None else _protocols(self.sampled)


def _protocols(text: str) -> list[SampledProtocol]:
    protocols = []
    for word in text.split(","):
        if not (match := re.fullmatch(r"\s*(all|one)\s*\+\s*([1-9][0-9]{0,8})\s*", word)):
            raise ValueError(
                f"{word.strip()!r} is not all+N or one+N, with N negatives from 1 up. "
                "Give, for example, all+100,one+99"
            )
        protocols.append(SampledProtocol(match[1] == "one", int(match[2])))
    return list(dict.fromkeys(protocols))
