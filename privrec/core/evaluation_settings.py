"""The settings that say how a model is judged."""

from typing import Literal

from pydantic import Field

from privrec.core.options import Flags

#: These change what is measured, and leave the trained model as it is.
ONLY_FOR_JUDGING = ("top_k", "sampled", "evaluate_users", "rerank", "rerank_strength", "curve")


class EvaluationSettings(Flags):
    top_k: int = Field(10, ge=1, le=10_000, description="The length of each list that is judged.")
    evaluate_on: Literal["test", "valid"] = Field("test", description="Tune on valid only.")
    sampled: str | None = Field(
        None, description="Also rank among sampled negatives: all+100, one+99, or a list of these."
    )
    evaluate_users: int | None = Field(None, ge=1, description="Judge a sample of this many users.")
    rerank: Literal["none", "genre", "popularity"] = Field(
        "none", description="Calibrate each list to its user's history, on the device."
    )
    rerank_strength: float = Field(0.5, ge=0, le=1, description="Calibration's weight in a list.")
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
