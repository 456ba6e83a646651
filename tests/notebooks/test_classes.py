"""Plug-ins that are given as classes, above all those of a notebook."""

import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import plug_ins
import pytest
from command_line import privrec_command
from helpers import COUNTS, small_dataset
from runs_on_disk import environment, stop_after

import privrec
from privrec import InputError, Settings
from privrec.core.class_digests import ClassDigest
from privrec.engines.ray.session import ray_session
from privrec.models.registry import model_class
from privrec.runs.fingerprints import plug_in_sources
from privrec.studies import workers
from privrec.studies.verdict import VerdictSettings, plan_verdict

CELL = """
import os
from functools import cached_property, lru_cache

import numpy as np
from privrec.models import Model, Options, Query, Scorer, Vectors
from privrec.strategies import RecommenderStrategy

POWER = np.array(0.5)

@lru_cache
def name_of(step):
    return f"counts-{step}"

def weighted(histories, gain):
    with open(f"{LOG}/{os.getpid()}", "w"):
        return histories.matrix.multiply(gain / np.maximum(histories.counts, 1)[:, None] ** POWER)

class MineOptions(Options):
    gain: float = 1.0

class Mine(Model):
    "Weighted counts."
    options_type, sign = MineOptions, 1

    @cached_property
    def shapes(self):
        return {"counts": (len(self.context.catalogue),)}

    def schedule(self):
        return [Query(name_of(t), self.shapes) for t in range(3) if str(t) in {"0", "1", "2"}]

    def contributions(self, query, state, histories, device):
        return {"counts": Vectors(weighted(histories, gain=self.options.gain).tocsr())}

    def scorer(self, state):
        return Same(self.sign * state["counts"])

class Same(Scorer):
    def __init__(self, values):
        super().__init__()
        self.values = values

    def scores(self, histories):
        return np.tile(self.values, (len(histories), 1))

class Counting(RecommenderStrategy):
    checkpointed, rounds_seen = ("rounds_seen",), 0

    def aggregate_train(self, server_round, replies):
        Counting.rounds_seen += 1
        return super().aggregate_train(server_round, replies)
"""
REVERSED = CELL.replace("MineOptions, 1", "MineOptions, -1")
KNOWN = {"seed": 0, "clients": 3, "public_users": "ids"}


@pytest.fixture
def notebook(kernel, tmp_path):
    (tmp_path / "log").mkdir()
    return lambda *cells: kernel(f"LOG = {str(tmp_path / 'log')!r}", *cells)


def computed_elsewhere():
    """Whether another process has computed a contribution since the last call."""
    pids = {path.unlink() or int(path.name) for path in Path("log").iterdir()}
    return bool(pids - {os.getpid()})


def run(out, resume=False, progress=None, **settings):
    settings = Settings(**KNOWN | settings)
    return privrec.run(settings, dataset=small_dataset(), out=out, resume=resume, progress=progress)


def study(model, **more):
    spec = {"settings": {"clients": 3, "model": model}, "seeds": [0, 1]}
    return privrec.study(spec, dataset=small_dataset(), **more)


def test_a_class_of_a_module_is_its_name():
    settings = Settings(model=plug_ins.Counts, weighting=plug_ins.Squares)
    assert settings == Settings(model=COUNTS, weighting="plug_ins:Squares")
    assert type(settings.model) is str


def test_what_is_no_plug_in_is_refused(notebook):
    main = notebook(CELL)
    with pytest.raises(InputError, match="a class and not an instance"):
        Settings(strategy=main.Counting(Settings()))
    with pytest.raises(InputError, match=r"--model '__main__:Same' must subclass \S+Model"):
        run("run", model=main.Same)


def test_a_notebooks_classes_train_and_leave_only_their_names(notebook):
    main = notebook(CELL)
    done = run("run", model=main.Mine, strategy=main.Counting)
    assert main.Counting.rounds_seen == 3
    assert type(privrec.load_release("run").model) is main.Mine
    config = json.loads(Path("run/result.json").read_text())["config"]
    assert (config["model"], config["strategy"]) == ("__main__:Mine", "__main__:Counting")
    assert done.metrics == run("named", model="__main__:Mine", strategy=main.Counting).metrics
    files = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert not any(b"cloudpickle" in content or b"Weighted" in content for content in files)


def test_a_stored_run_needs_its_class_defined_again(notebook, monkeypatch):
    listed = run("run", model=notebook(CELL).Mine).recommend("1")
    monkeypatch.setattr(pickle, "loads", None)
    notebook()
    for trust in ((), "__main__"):
        with pytest.raises(InputError, match="class of a notebook"):
            privrec.load_release("run", trust=trust)
    assert privrec_command("recommend", "run", "--user=1").code == 2
    notebook(CELL)
    assert privrec.load_run("run").recommend("1") == listed


@pytest.mark.slow
def test_settings_and_runs_keep_their_class_when_its_name_is_taken(notebook):
    def with_sign(sign):
        class Signed(plug_ins.Counts):
            def scorer(self, state):
                return plug_ins.SameForAll(sign * state["counts"])

        return Signed

    classes = with_sign(1), with_sign(-1)
    first = Settings(**KNOWN, model=classes[0])
    first = pickle.loads(pickle.dumps(copy.deepcopy(first.replace(dim=2).without_privacy())))
    second = Settings(**KNOWN, model=classes[1])
    runs = [privrec.run(each, dataset=small_dataset()) for each in (first, second)]
    assert runs[0].metrics["ndcg@10"] > 3 * runs[1].metrics["ndcg@10"]
    assert tuple(type(each.release.model) for each in runs) == classes
    with pytest.raises(InputError, match="Signed has changed"):  # a name is its latest class
        privrec.attack(runs[0].folder, models=6)
    assert privrec.attack(runs[0], models=6)["models"] == 6
    assert type(privrec.load_release(runs[0].folder, trust=classes[0]).model) is classes[0]


def test_so_do_the_runs_of_a_verdict(notebook):
    main = notebook(CELL)
    first, settings = main.Mine, Settings(model=main.Mine)
    exec(REVERSED, vars(main))
    _, runs, _ = plan_verdict(settings, VerdictSettings())
    assert model_class(runs[-1].settings.model) is first


def test_a_run_resumes_after_a_restart_unless_the_class_was_edited(notebook):
    def go(main, out="run", **more):
        return run(out, resume=True, model=main.Mine, strategy=main.Counting, **more)

    unbroken = go(notebook(CELL), "unbroken").release.state
    with pytest.raises(KeyboardInterrupt):
        go(notebook(CELL), progress=stop_after(2))
    with pytest.raises(InputError, match="__main__:Mine has changed"):
        go(notebook(REVERSED))
    np.testing.assert_equal(go(notebook(CELL)).release.state, unbroken)
    edited = notebook(REVERSED)
    for stale in (lambda: go(edited), lambda: privrec.attack("run"), lambda: privrec.report("run")):
        with pytest.raises(InputError, match="__main__:Mine has changed"):
            stale()


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("Weighted counts.", "Other words.", ()),
        ("\nclass Mine(", "\n# A comment.\nUNUSED = 1\nclass Mine(", ()),
        ("np.array(0.5)", "np.array(0.25)", (True,)),
        ("float = 1.0", "float = 2.0", (True, False)),
        ("counts, 1)", "counts, 2)", (True, False)),
        ("gain=self", "other=self", (True, False)),
        ("counts-{step}", "sums-{step}", (True, False)),
        ("catalogue),)", "catalogue), 1)", (True, False)),
        ("= values", "= -values", (True, False)),
    ],
)
def test_a_digest_follows_all_that_the_class_uses(notebook, old, new, changes):
    before, after = notebook(CELL).Mine, notebook(CELL.replace(old, new)).Mine
    for data in (True, False):
        differs = ClassDigest(before, data=data).hex != ClassDigest(after, data=data).hex
        assert differs == (data in changes)


@pytest.mark.slow
def test_a_digest_is_the_same_in_another_process_and_in_other_cells(notebook):
    imports, _, rest = CELL.partition("POWER")
    mine = notebook(imports, "LOG = ''", "POWER" + rest).Mine
    code = f"{CELL}\nLOG = ''\nfrom privrec.core.class_digests import ClassDigest\n"
    code += "print(*(ClassDigest(Mine, data=data).hex for data in (True, False)))"
    output = subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True)
    assert output.split() == [ClassDigest(mine, data=data).hex for data in (True, False)]


def test_a_study_repeats_only_the_runs_of_an_edited_class(notebook):
    first = study(notebook(CELL).Mine).results
    assert study(notebook(CELL).Mine).results.equals(first)  # to the seconds that each took
    assert (study(notebook(REVERSED).Mine).results["ndcg@10"] < first["ndcg@10"]).all()


def test_the_users_modules_that_a_class_needs_travel_with_it(notebook):
    main = notebook(CELL, "import plug_ins\nclass Same(plug_ins.SameForAll): pass")
    assert list(plug_in_sources(Settings(model=main.Mine))) == ["plug_ins"]


@pytest.mark.slow
def test_a_notebooks_model_is_audited_and_is_part_of_a_hybrid(notebook):
    main = notebook(CELL)
    found = privrec.audit(Settings(**KNOWN, model=main.Mine), dataset=small_dataset(), trials=100)
    assert (found["model"], found["violated"]) == ("__main__:Mine", False)
    hybrid = run("run", model="hybrid", options={"first": main.Mine, "second": "popularity"})
    assert hybrid.release.model.options.first == "__main__:Mine"
    assert len(hybrid.recommend("1")) == 10


@pytest.mark.long
class TestOnRay:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def session(cls):
        with ray_session("local"):
            yield

    def test_the_ray_engine_trains_what_the_local_one_does(self, notebook):
        main = notebook(CELL)
        here = run("here", model=main.Mine, strategy=main.Counting)
        assert not computed_elsewhere()
        there = run("there", model="__main__:Mine", strategy=main.Counting, engine="ray", cores=1)
        assert computed_elsewhere()
        np.testing.assert_equal(there.release.state, here.release.state)

    @pytest.mark.long
    def test_so_it_does_a_class_from_a_folder_that_was_added_to_the_path(self, notebook):
        notebook()
        here, there = (run(e, model=plug_ins.Counts, engine=e, cores=1) for e in ("local", "ray"))
        np.testing.assert_equal(there.release.state, here.release.state)

    @pytest.mark.long
    def test_an_attacks_workers_find_what_this_process_does(self, notebook):
        mine = notebook(CELL).Mine
        here = privrec.attack(run("here", model=mine), models=6)
        assert privrec.attack(run("there", model=mine), models=6, workers=2)["auc"] == here["auc"]
        assert computed_elsewhere()

    @pytest.mark.long
    def test_a_studys_workers_get_each_definition(self, notebook, monkeypatch):
        for number, cell in enumerate((CELL, REVERSED)):
            mine = notebook(cell).Mine
            here = study(mine, out=f"here{number}", cores=1).results
            with monkeypatch.context() as patch:
                patch.setattr(workers.Workers, "_wants_ray", lambda *_: True)
                there = study("__main__:Mine" if number else mine, out=f"there{number}").results
            assert computed_elsewhere()
            assert there["ndcg@10"].equals(here["ndcg@10"])

    @pytest.mark.long
    def test_a_class_that_cannot_be_pickled_stays_here_or_is_refused(self, notebook, monkeypatch):
        mine = notebook(CELL, "import threading\nMine.lock = threading.Lock()").Mine
        monkeypatch.setattr(workers.Workers, "_wants_ray", lambda *_: True)
        assert not study(mine).failures
        assert privrec.attack(run("run", model=mine), models=6, workers=2)["models"] == 6
        assert not computed_elsewhere()
        with pytest.raises(InputError, match=r"cannot be sent to a worker .*lock"):
            run("ray", model=mine, engine="ray", cores=1)
        assert not Path("ray").exists()


def test_a_notebooks_unused_options_can_arrive_in_a_process_twice():
    cell = """
import sys, cloudpickle
from privrec.core.options import Options
class Base(Options):
    shift: float = 0.0
class Knobs(Base):
    power: float = 1.0
sys.stdout.buffer.write(cloudpickle.dumps(Knobs))
"""
    sent = subprocess.check_output([sys.executable, "-c", cell], env=environment())
    assert [pickle.loads(sent)(power=power).power for power in (2, 3)] == [2, 3]
