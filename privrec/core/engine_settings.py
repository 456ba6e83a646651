"""The settings that say where a run computes. None of them changes its model."""

from typing import Any, Literal

from pydantic import Field, field_validator

from privrec.core.options import Flags


class EngineSettings(Flags):
    engine: Literal["local", "ray"] = Field("local", description="Where the clients run.")
    ray_address: str | None = Field(None, description="Attach to this Ray cluster, as host:port.")
    gpus: str = Field(
        "auto", description="auto, none, GPUs to deal out (0,1), or a client:GPU map (0:1,1:0)."
    )
    gpu_fraction: float = Field(
        1, ge=0.01, le=1, description="The share of a GPU that each Ray worker takes."
    )
    cores: int | None = Field(None, ge=1, description="The most cores to use; by default all.")
    timeout: float = Field(
        3600, gt=0, description="Seconds that a client may take over one message."
    )

    @field_validator("gpus", mode="before")
    @classmethod
    def _gpus_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, int) else value
