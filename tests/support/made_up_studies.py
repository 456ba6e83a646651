"""Stored studies whose figures the test chooses, and ways to read their reports."""

from html.parser import HTMLParser

from privrec.core.files import write_json
from privrec.studies.grid import StudyFile, expand
from privrec.studies.outcomes import Outcome
from privrec.studies.stored import StoredStudy, record_path

NONE = {"label": "none", "privacy": "none"}


def level(epsilon, privacy="client", **more):
    return {"label": f"{privacy} {epsilon} {more}", "privacy": privacy, "epsilon": epsilon, **more}


def record(settings, figures):
    """`figures` has a study's flat names, and may also hold `attack`, `curve` and `spent`."""
    figures, clients = dict(figures), settings.clients or 10
    attack, curve = figures.pop("attack", None), figures.pop("curve", [])
    spent = figures.pop("spent", [(settings.epsilon or 4) * 0.999] * clients)
    privacy = {"mechanism": settings.privacy, "unit": None, "epsilon": None, "warnings": []}
    if settings.privacy != "none":
        budget = None if settings.noise_multiplier else settings.epsilon or 4
        privacy |= {
            "unit": settings.unit,
            "epsilon": max(spent),
            "delta": 0.0 if settings.privacy == "ldp" else settings.delta,
            "holds_against": "everyone" if settings.privacy == "ldp" else "the server",
            "clients": [{"budget": budget, "epsilon": each} for each in spent],
        }
    groups = {}
    for name, value in figures.items():
        metric, _, group = name.partition("/")
        groups.setdefault(group, {"users": 100, "metrics": {}})["metrics"][metric] = value
    result = {
        "config": settings.model_dump(mode="json"),
        "dataset": {"name": settings.data, "synthetic": settings.data == "synthetic"},
        "metrics": groups.pop("")["metrics"],
        "groups": groups,
        "timing": {"total_s": 2.0},
        "curve": [{"round": i, "valid_ndcg": y} for i, y in enumerate(curve, 1)],
        "privacy": privacy,
        "notes": [],
        "clients": [{"name": str(i), "device": "cpu"} for i in range(clients)],
    }
    return {"format_version": 1, "result": result, **({"attack": attack} if attack else {})}


def attack(auc, ceiling=None):
    rates = [0.01, 0.1, 1]
    return {
        "unit": "user",
        "privacy": {"unit": ceiling and "user"},
        "auc": auc,
        "accuracy": auc and auc - 0.01,
        "tpr_at_1pct_fpr": None,
        "tpr_at_0_1pct_fpr": None,
        "confidence": 0.95,
        "intervals": {"auc": auc and [auc - 0.02, auc + 0.02]},
        "ceiling": ceiling and {"auc": ceiling},
        "groups": {},
        "roc": {"fpr": rates, "tpr": auc and [0, auc, 1]},
    }


def made_up_study(folder, figures_of, about=None, **file):
    """`figures_of` gives a run's figures from its settings, or an error, or None if it waits."""
    spec, outcomes = StudyFile(**{"settings": {"data": "films"}, **file}), []
    (folder / "runs").mkdir(parents=True, exist_ok=True)
    for number, cell in enumerate(expand(spec, {})):
        found, key = figures_of(cell.settings), f"{number:024x}"
        if isinstance(found, dict):
            write_json(record_path(folder, key), record(cell.settings, found))
        outcomes.append(Outcome(cell, key, error=found if isinstance(found, str) else ""))
    write_json(folder / "study.json", StoredStudy(folder, spec, outcomes, **about or {}).index())
    return folder


class Html(HTMLParser):
    """A page's elements, and its text as a reader sees it."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data
