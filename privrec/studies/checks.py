"""Each bound of a verdict: what an ε achieved, how sure that is, and what would make it sure.

Each bound has a 95% interval, paired over users with the run without privacy, and widened for the
noise. A group is too small to tell if it has under 30 users, or if its NDCG without privacy has a
margin above 20% of itself. A bound that the data does not define is skipped and named.

The attack looks for users, or for interactions where those are the unit. What must be within its
bound:

- If it was measured: its AUC, and the top of its interval or the upper bound that ε sets, whichever
  is lower.
- If it had too few users to measure: the upper bound that ε sets.
- If it failed or did not run: 1, so that only `--max-attack-auc 1` lets that ε pass.

The guarantee alone keeps the AUC under the default of 0.6 at ε = 1. A larger ε must show it by
measurement.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from privrec.core.verdict_settings import VerdictSettings
from privrec.studies.grid import StudyRun
from privrec.studies.results import USER_GROUPS
from privrec.studies.uncertainty import Uncertain

#: A group is too small to tell with fewer users, or if its NDCG without privacy has a wider
#: margin, as a share of itself. Neither depends on the private runs, and so on their noise.
_FEWEST_USERS, _WIDEST_MARGIN = 30, 0.2
#: Twice the users at which the interval would just clear its bound do so four times in five.
_FOR_POWER = 2
#: No one is asked for more than this many times their users.
_MOST_GROWTH = 100


@dataclass(frozen=True)
class Check:
    """One bound of a verdict, with the value that an ε achieved."""

    name: str
    #: None where the data does not define it. Such a bound is not applied.
    value: float | None
    bound: float
    is_floor: bool
    is_share: bool = True
    #: The flag that sets the bound.
    flag: str = ""
    #: At 95%, over users and the noise.
    interval: tuple[float, float] | None = None
    users: int | None = None
    #: Whether the draws of the noise make more of the interval than the users do.
    is_mostly_noise: bool = False
    #: Of a group that is reported, and decides nothing.
    is_too_small: bool = False

    def _is_beyond(self, value: float) -> bool:
        return value < self.bound if self.is_floor else value > self.bound

    @property
    def is_missed(self) -> bool:
        return self.value is not None and not self.is_too_small and self._is_beyond(self.value)

    @property
    def is_close(self) -> bool:
        """Whether the interval lies on both sides of the bound."""
        if self.interval is None or self.is_too_small:
            return False
        return self._is_beyond(self.interval[0]) != self._is_beyond(self.interval[1])

    @property
    def is_clearly_missed(self) -> bool:
        return self.is_missed and not self.is_close

    @property
    def worst(self) -> float:
        """The end of the interval that a bound would have to allow."""
        return (self.interval or (math.nan, math.nan))[not self.is_floor]

    @property
    def shortfall(self) -> float:
        """For a close call, the share of the interval that is beyond the bound."""
        low, high = self.interval or (0, 1)
        return abs(self.worst - self.bound) / (high - low) if self.is_close else 0.0

    def __str__(self) -> str:
        style = ".1%" if self.is_share else ".3f"
        about = f"at {'least' if self.is_floor else 'most'} {self.bound:{style}} wanted"
        text = f"{self.name} is {self.value:z{style}} ({about})"
        is_wanted = self.is_close or self.is_too_small
        if self.interval is None or self.value in self.interval or not is_wanted:
            return text
        return text + ", with a 95% interval of {:z{style}} to {:z{style}}".format(
            *self.interval, style=style
        )

    def what_would_settle(self) -> str:
        """For a close call: the evidence that would decide it, or the bound that is clearly met."""
        rounded = (math.floor if self.is_floor else math.ceil)(self.worst * 100) / 100
        looser = f"it clearly meets {self.flag} {rounded:z.2f}"
        if self.users is None:  # the attack's
            return f"More users would settle that, and {looser}."
        growth = _FOR_POWER / max(abs(2 * self.shortfall - 1), 1e-9) ** 2
        if growth > _MOST_GROWTH:
            return f"That is too near the bound for more data to settle, and {looser}."
        if self.is_mostly_noise:
            return f"More --repeats would settle that, and {looser}."
        wanted = int(float(f"{growth * self.users:.2g}"))
        return (
            f"About {wanted:,} evaluated users, against {self.users:,} here, would settle that, "
            f"and {looser}."
        )


def is_too_small(users: int | None, ndcg: float, margin: float) -> bool:
    """Whether a group, with this NDCG without privacy, is too small to tell."""
    return (users is not None and users < _FEWEST_USERS) or margin > _WIDEST_MARGIN * ndcg


def quality_checks(
    private: Sequence[StudyRun], base: Sequence[StudyRun], bounds: VerdictSettings, k: int
) -> list[Check]:
    """Runs with privacy against those without it, paired over users. The first is of accuracy."""
    result = base[0].record["result"] if base else {}
    everyone = result.get("dataset", {}).get("users_evaluated")

    def check(name: str, metric: str, setting: str, users: int | None = everyone) -> Check:
        """`keep…` bounds a share from below. The others bound a rise: lift's is no share."""
        is_floor, is_share = setting.startswith("keep"), setting != "max_lift_rise"
        bound, flag = getattr(bounds, setting), bounds.spell(setting)
        found = Check(name, None, bound, is_floor, is_share, flag)
        new, old = Uncertain.of(private, metric), Uncertain.of(base, metric)
        if new is None or old is None or (is_share and not old.value):
            return found
        change = new.over(old) if is_share else new.minus(old)
        value, half = change.value - (is_share and not is_floor), change.margin
        low = max(value - half, 0) if is_floor else value - half
        return replace(
            found,
            value=value,
            interval=(low, value + half) if half else None,
            users=users,
            is_mostly_noise=change.noise > change.of_users,
            is_too_small=setting == "keep_group" and is_too_small(users, old.value, old.margin),
        )

    sizes = {name: group.get("users") for name, group in result.get("groups", {}).items()}
    of_groups = [
        check(f"the NDCG kept by {name} users", f"ndcg@{k}/{name}", "keep_group", sizes.get(name))
        for name in USER_GROUPS
    ]
    return [
        check("the NDCG kept", f"ndcg@{k}", "keep"),
        *of_groups,
        check("the coverage kept", f"coverage@{k}", "keep_coverage"),
        check("the rise in popularity lift", f"popularity_lift@{k}", "max_lift_rise"),
        check("the rise in miscalibration", f"miscalibration@{k}", "max_miscalibration_rise"),
    ]


def attack_check(runs: Sequence[StudyRun], bounds: VerdictSettings) -> Check:
    """The most that the attack's AUC may be, on the evidence. What was not measured is no pass.

    A small sample can make a leak look like chance, so the top of the interval counts, unless the
    guarantee rules that much out. Several attacks count by their means.
    """
    bound, flag = bounds.max_attack_auc, bounds.spell("max_attack_auc")
    failed = Check("the attack failed or did not run, so its possible AUC", 1, bound, False, False)
    if not (attacks := [attack for run in runs if (attack := run.record.get("attack"))]):
        return failed
    most = max((attack["ceiling"] or {"auc": 1.0})["auc"] for attack in attacks)
    if any(attack["auc"] is None for attack in attacks):
        name = "the attack has too few users to measure, and its possible AUC"
        return replace(failed, name=name, value=most)
    auc = fmean(attack["auc"] for attack in attacks)
    low, high = (fmean(attack["intervals"]["auc"][end] for attack in attacks) for end in (0, 1))
    top = max(auc, min(high, most))
    name = "the attack's AUC" if auc > bound else "the top of the interval for the attack's AUC"
    value = auc if auc > bound else top
    return replace(failed, name=name, value=value, flag=flag, interval=(min(low, auc), top))
