"""What a study's runs took: time as measured, and energy as estimated from it."""

from collections.abc import Collection
from typing import Any

from privrec.core.text import duration

_CORE_WATTS = 10
_GPU_WATTS = 300
#: A data centre's power for each watt of computing.
_OVERHEAD = 1.5
_GRAMS_PER_KWH = 400
_ASSUMPTIONS = (
    f"Energy is estimated, not metered: {_CORE_WATTS} W for a busy core and {_GPU_WATTS} W for a "
    f"GPU in use, times {_OVERHEAD} for cooling and supply, at {_GRAMS_PER_KWH} g of CO₂ a kWh."
)


def cost_of(records: Collection[dict[str, Any]]) -> dict[str, Any]:
    """Of these runs, whenever they ran. Failed runs, and reading the data, are not counted."""
    cpu = sum(record.get("cpu_seconds", 0) for record in records)
    gpu = sum(map(_gpu_seconds, records))
    energy = (cpu * _CORE_WATTS + gpu * _GPU_WATTS) * _OVERHEAD / 3600
    return {
        "wall_seconds": sum(record.get("wall_share_seconds", 0) for record in records),
        "cpu_seconds": cpu,
        "gpu_seconds": gpu,
        "energy_wh": energy,
        "co2_grams": energy * _GRAMS_PER_KWH / 1000,
        "assumptions": _ASSUMPTIONS,
    }


def describe_cost(cost: dict[str, Any]) -> str:
    return (
        f"The runs took {duration(cost['wall_seconds'])}, and {duration(cost['cpu_seconds'])} of "
        f"CPU time: about {_rough(cost['energy_wh'])} Wh and {_rough(cost['co2_grams'])} g of CO₂. "
        f"{cost['assumptions']}"
    )


def _rough(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"


def _gpu_seconds(record: dict[str, Any]) -> float:
    result = record["result"]
    devices = {name for each in result["clients"] for name in (each["device"] or "").split(",")}
    seconds = result["timing"]["total_s"] + record.get("attack", {}).get("seconds", 0)
    return seconds * sum(name.startswith("cuda") for name in devices)
