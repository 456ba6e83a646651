"""The figures that a report plots, with the words for them."""

from dataclasses import dataclass

from privrec.studies.report.page import COLOURS, INK, Look

USER_GROUPS = ("niche", "diverse", "blockbuster")
ITEM_GROUPS = ("head", "tail")
GROUP_NAMES = {
    "": "all",
    **{group: f"{group} users" for group in USER_GROUPS},
    **{group: f"{group} items" for group in ITEM_GROUPS},
}
GROUP_LOOKS = {
    "": Look(INK, "o"),
    "niche": Look(COLOURS[1], "^"),
    "diverse": Look(COLOURS[2], "s"),
    "blockbuster": Look(COLOURS[0], "D"),
    "head": Look(COLOURS[4], "P"),
    "tail": Look(COLOURS[3], "v"),
}
GROUPS_EXPLAINED = (
    "The head is the most popular fifth of the items, and the tail is the rest. Niche users' "
    "histories are under 50% head items, and blockbuster users' over 85%; the rest are diverse."
)


@dataclass(frozen=True)
class Metric:
    #: As in a result, with `@K` for the length of a list.
    key: str
    name: str
    meaning: str

    @property
    def slug(self) -> str:
        return self.key.replace("@K", "")

    def label(self, k: int) -> str:
        return self.name.replace("@K", f"@{k}")

    def explained(self, k: int) -> str:
        return f"{self.label(k)} {self.meaning}."


NDCG = Metric("ndcg@K", "NDCG@K", "is how well held-back items are ranked; higher is better")
LIFT = Metric(
    "popularity_lift@K",
    "Popularity lift",
    "is how much more popular lists are than their users' histories; 0 is neutral",
)
COVERAGE = Metric("coverage@K", "Coverage", "is the share of items that some list holds")
BIAS = (
    Metric(
        "miscalibration@K",
        "Miscalibration",
        "is how far a list's categories are from its user's, in nats; lower is better",
    ),
    LIFT,
    Metric("novelty@K", "Novelty", "is the mean of −ln(popularity) over a list"),
    COVERAGE,
    Metric("dpf@K", "Producer gap (DPF)", "is the head's coverage minus the tail's; 0 is even"),
    Metric("exposure_gap@K", "Exposure gap", "is the head's share of list places minus the tail's"),
)
#: Each metric with the groups that it is shown for.
BY_GROUP = (
    *((metric, USER_GROUPS) for metric in (NDCG, *BIAS)),
    *((metric, ITEM_GROUPS) for metric in (NDCG, COVERAGE)),
)


def number(value: float | None) -> str:
    return "not defined" if value is None else f"{value:z.3f}"
