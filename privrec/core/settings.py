"""Every setting of a run. Each is a flag, a key of a run file and a key of Flower's run config."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from privrec.core.data_settings import DataSettings
from privrec.core.engine_settings import EngineSettings
from privrec.core.errors import InputError
from privrec.core.evaluation_settings import EvaluationSettings
from privrec.core.options import Flags

DEFAULT_EPSILON = 4.0
DEFAULT_CLIENTS = 10
#: Far past any meaningful guarantee, and well inside what the accountant computes exactly.
LARGEST_EPSILON = 1e6


class ModelSettings(Flags):
    model: str = Field("subspace", description="A built-in model, or module:Class.")
    rounds: int | None = Field(None, ge=1, description="Rounds of the model's iteration.")
    epochs: int | None = Field(None, ge=1, description="Local steps or passes in each round.")
    dim: int | None = Field(None, ge=1, description="The number of factors.")
    batch_size: int | None = Field(None, ge=1, description="The size of a local mini-batch.")
    options: dict[str, Any] = Field({}, description="The model's own options.")


class PrivacySettings(Flags):
    privacy: Literal["none", "client", "secure", "dp-sgd", "ldp"] = Field(
        "secure",
        description="Who adds noise: nobody, each client in full, each a share, each at every "
        "local step, or each user once.",
    )
    unit: Literal["user", "client", "interaction"] = Field(
        "user", description="What ε protects. Under dp-sgd and ldp, by default one record."
    )
    epsilon: float | None = Field(
        None,
        ge=1e-6,
        le=LARGEST_EPSILON,
        description="ε for the whole run; 4 if no budget is given.",
    )
    delta: float = Field(1e-5, gt=0, lt=1, description="δ for the whole run.")
    budgets: str | None = Field(
        None, description="Each client's ε: a list such as 1,4,8, or a file."
    )
    total_epsilon: float | None = Field(
        None, ge=1e-6, le=LARGEST_EPSILON, description="A cap on the sum of the clients' budgets."
    )
    budget_split: Literal["even", "users"] = Field(
        "even", description="How --total-epsilon is split among the clients."
    )
    noise_multiplier: float | None = Field(
        None,
        ge=1e-6,
        le=1e9,
        description="Fix each release's noise; ε follows, and any budget stops a client.",
    )
    dropouts: int | None = Field(None, ge=0, description="Clients that a secure round may lose.")
    colluders: int | None = Field(
        None, ge=0, description="Clients of a secure round that may side with the server."
    )
    masks: bool = Field(
        True, description="Really mask secure sums. Skipping gives the same model, for studies."
    )
    private_items: float = Field(
        0, ge=0, lt=1, description="The share of the budget that chooses the catalogue privately."
    )

    @property
    def noises_updates(self) -> bool:
        """False without privacy, and under `ldp`, where the data themselves are noised."""
        return self.privacy not in ("none", "ldp")

    @field_validator("budgets", mode="before")
    @classmethod
    def _budgets_as_text(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return str(value) if isinstance(value, int | float) else value


class FederationSettings(Flags):
    clients: int | None = Field(
        None, ge=1, description="The number of clients; 10 unless the data or --budgets say."
    )
    fraction: float = Field(1, gt=0, le=1, description="The share of clients in each round.")
    sampler: str = Field(
        "softmax", description="Who takes part: softmax, proportional, uniform or module:Class."
    )
    weighting: str = Field(
        "inverse-variance", description="Averaging: inverse-variance, size, plain or module:Class."
    )
    strategy: str = Field("default", description="A strategy of your own, as module:Class.")
    server_rate: float | None = Field(None, gt=0, description="The server's learning rate.")
    server_decay: float | None = Field(None, gt=0, le=1, description="The rate's factor each step.")
    server_momentum: float | None = Field(None, ge=0, lt=1, description="The server's momentum.")
    tolerance: float = Field(
        0, ge=0, description="Stop once a step is below this share of the model's norm."
    )


class Settings(
    EngineSettings,
    EvaluationSettings,
    FederationSettings,
    PrivacySettings,
    ModelSettings,
    DataSettings,
):
    """All that defines a run."""

    @model_validator(mode="after")
    def _check_privacy_and_engine(self) -> Self:
        budgets = [
            n for n in ("epsilon", "budgets", "total_epsilon") if getattr(self, n) is not None
        ]
        if len(budgets) > 1:
            raise ValueError(
                f"{' and '.join(map(self.spell, budgets))} each set the budget: keep one"
            )
        protects_records = self.privacy in ("dp-sgd", "ldp")
        if protects_records and "unit" not in self.model_fields_set:
            # Left unset, so that a copy with another mechanism or model gets its own default.
            is_user = self.privacy == "dp-sgd" and self.model == "vae"
            self.__dict__["unit"] = "user" if is_user else "interaction"
        if self.privacy not in ("none", "client") and self.unit == "client":
            raise ValueError("--unit client needs --privacy client")
        if self.privacy == "ldp" and self.unit != "interaction":
            raise ValueError("--privacy ldp protects one interaction: leave --unit out")
        if self.privacy == "ldp" and self.noise_multiplier is not None:
            raise ValueError("--privacy ldp flips cells and has no multiplier: give --epsilon")
        if self.private_items and (self.privacy not in ("client", "secure") or self.unit != "user"):
            raise ValueError("--private-items needs --privacy secure or client, with --unit user")
        if self.ray_address and self.engine != "ray":
            raise ValueError("--ray-address needs --engine ray")
        return self

    @property
    def seed_of_public_choices(self) -> int:
        return next(seed for seed in (self.public_seed, self.seed, 0) if seed is not None)

    def without_privacy(self) -> Self:
        """The same run with no noise, as a baseline."""
        names = PrivacySettings.model_fields
        kept = {k: v for k, v in self.model_dump(exclude_unset=True).items() if k not in names}
        return type(self)(**kept, privacy="none")


def merge_values(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Combine settings, the later over the earlier. Keys may be dashed, or dotted to nest."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            name, _, rest = key.replace("-", "_").partition(".")
            if rest:
                value = {rest: value}
            if isinstance(value, Mapping):
                earlier = merged.get(name)
                value = merge_values(earlier if isinstance(earlier, dict) else {}, value)
            merged[name] = value
    return merged


def parse_assignments(assignments: Collection[str]) -> dict[str, Any]:
    """`KEY=VALUE` words as a flat dict. A value is read as TOML where it can be, else as text."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and key.strip()):
            raise InputError(f"--set {assignment!r} must have the form KEY=VALUE")
        try:
            values[key.strip()] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key.strip()] = text.strip()
    return values


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is not a TOML file of settings ({error}). Ratings are given with --data"
        ) from None
