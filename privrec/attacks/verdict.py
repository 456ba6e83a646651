"""An attack's trials, summed up as the document that is printed and saved."""

from collections import Counter
from typing import Any

from privrec.attacks.ceiling import Ceiling
from privrec.attacks.figures import CONFIDENCE, measure
from privrec.attacks.game import Game
from privrec.attacks.trials import Outcome
from privrec.core.seeds import public_rng
from privrec.metrics.groups import user_groups


def verdict(game: Game, outcome: Outcome, ceiling: Ceiling | None, seed: int) -> dict[str, Any]:
    rng, headline = public_rng(seed, "attack intervals"), outcome.headline
    chosen, users = Counter(outcome.chosen), game.users
    return {
        **measure(headline, users, rng),
        "confidence": CONFIDENCE,
        "candidates": len(game),
        "method": chosen.most_common(1)[0][0],
        "ceiling": ceiling and ceiling.to_json(),
        "control": measure(outcome.control, users, rng),
        "methods": {
            name: {**measure(trials, users, None), "times_chosen": chosen[name]}
            for name, trials in outcome.by_method.items()
        },
        "groups": {
            name: measure(headline.where(is_in[users[headline.candidates]]), users, rng)
            for name, is_in in user_groups(game.histories.matrix).items()
        },
    }
