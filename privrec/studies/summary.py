"""A finished run in a few lines of plain text."""

from privrec.core.text import counted, printable
from privrec.runs.folder import Run


def summarise(run: Run) -> list[str]:
    result, privacy = run.result, run.privacy
    data, config = result["dataset"], result["config"]
    label = " (SYNTHETIC data, not real ratings)" if data["synthetic"] else ""
    figures = (
        f"{name} {'not defined' if value is None else format(value, '.4f')}"
        for name, value in sorted(run.metrics.items(), key=lambda entry: entry[0][:4] != "ndcg")
    )
    rows = [
        (
            "Data",
            f"{data['name']}{label}: {data['users']:,} users, {data['items']:,} items, "
            f"{data['interactions']:,} interactions",
        ),
        *(
            ("Dropped", f"{counted(n, 'row')}: {cause.replace('_', ' ')}")
            for cause, n in data["dropped"].items()
            if n
        ),
        ("Model", f"{result['model']['name']}: {result['model']['description']}"),
        (
            "Training",
            f"{counted(config['clients'], 'client')}, {counted(len(result['rounds']), 'round')}, "
            f"{result['timing']['total_s']:.1f} s in all",
        ),
        (
            "Judged on",
            f"the {config['evaluate_on']} items of {data['users_evaluated']:,} users, "
            "ranking the whole catalogue",
        ),
        ("Accuracy", ", ".join(figures)),
        ("Privacy", privacy["guarantee"]),
        *(("Warning", warning) for warning in privacy["warnings"]),
        *(("Note", note) for note in result["notes"]),
        ("Saved in", str(run.folder.absolute())),
    ]
    return [f"{title:<10} {printable(text)}" for title, text in rows]
