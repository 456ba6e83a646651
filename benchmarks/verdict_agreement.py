"""How often repeats of a verdict agree, as a Markdown table.

python benchmarks/verdict_agreement.py ml-100k.zip ml-1m.zip [--verdicts 20] [--out FOLDER]

Each verdict draws its own noise, and with --new-splits its own split. It is judged under several
bounds, which share their runs: the defaults, and others that bring it nearer to a close call.
Runs that have no say in the answer are left out: those on test data, and the attack on an ε that
validation data rules out. With --out, an interrupted benchmark goes on where it stopped.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from privrec import Dataset, Settings, load_dataset
from privrec.core.settings import EngineSettings
from privrec.studies.bounds import AXIS, candidates_of, label_of, possible_answers
from privrec.studies.executor import Executor, load_datasets
from privrec.studies.stored import StoredStudy
from privrec.studies.verdict import VerdictSettings, more_draws, plan_verdict

BOUNDS = {
    "the defaults": {},
    "--keep 0.8": {"keep": 0.8},
    "--max-attack-auc 1": {"max_attack_auc": 1},
}
COLUMNS = [
    *("Data", "Bounds", "Answers", "The same answer", "Ranges that hold it"),
    *("Close calls", "Answers in a range"),
]


class Answer(NamedTuple):
    """As in a `Verdict`."""

    epsilon: float | None
    possible: list[float | None]


def answer(settings: Settings, bounds: VerdictSettings, dataset: Dataset, out: Path) -> Answer:
    spec, runs, trials = plan_verdict(settings, bounds)
    stored, datasets = StoredStudy(out, spec, []), load_datasets(runs[:1], None, dataset)
    with Executor(stored, trials, datasets, EngineSettings(cores=settings.cores), None) as executor:
        validated = executor.run_trials()
        while True:
            useful = {
                label_of(each.epsilon)
                for each in candidates_of(validated, [], bounds, settings.top_k)
                if not any(check.is_clearly_missed for check in each.valid)
            }
            stored.runs = [run for run in runs if run.attack and run.labels[AXIS] in useful]
            executor.run_grid()
            if not (more := more_draws(validated, [*stored.runs, *runs], bounds)):
                break
            validated = executor.run_more_trials(more)
    tried = candidates_of(validated, stored.runs, bounds, settings.top_k)
    chosen = next((each.epsilon for each in tried if each.meets_bounds), None)
    return Answer(chosen, possible_answers(tried))


def summarise(found: list[Answer], sweep: list[float]) -> list[str]:
    answers = Counter(each.epsilon for each in found)
    usual, same = answers.most_common(1)[0]
    widths = [len(each.possible) for each in found]
    return [
        ", ".join(f"{x or 'none'} ({count})" for x, count in answers.most_common()),
        f"{same} of {len(found)}",
        str(sum(usual in each.possible for each in found)),
        str(sum(width > 1 for width in widths)),
        f"{fmean(widths):.1f} of {len(sweep) + 1}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--verdicts", type=int, default=20)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--epsilons", default=VerdictSettings().epsilons)
    parser.add_argument("--new-splits", action="store_true")
    parser.add_argument("--defaults-only", action="store_true", help="of the bounds")
    parser.add_argument("--cores", type=int)
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    print("| " + " | ".join(COLUMNS) + " |\n" + "|---" * len(COLUMNS) + "|", flush=True)
    names = list(BOUNDS)[: 1 if given.defaults_only else None]
    with tempfile.TemporaryDirectory() as scratch:
        for path in given.data:
            dataset, found = load_dataset(path), {name: [] for name in names}
            for seed in range(given.verdicts):
                split = seed if given.new_splits else 0
                settings = Settings(
                    model=given.model, seed=seed, public_seed=split, cores=given.cores
                )
                out = Path(given.out or scratch, f"{path.stem}-{given.model}-{split}-{seed}")
                for name in names:
                    bounds = VerdictSettings(epsilons=given.epsilons, **BOUNDS[name])
                    found[name].append(answer(settings, bounds, dataset, out))
            for name, verdicts in found.items():
                cells = [path.stem, name, *summarise(verdicts, bounds.sweep)]
                print("| " + " | ".join(cells) + " |", flush=True)
    print(f"\nThis process took {time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
