"""A real SuperLink and three real SuperNodes, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from command_line import privrec_command
from helpers import outside_epsilon
from owners import charges, copy_app, write_owners

import privrec

#: Long enough for a loaded machine.
PATIENCE = 480


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def descendants(pid):
    """Flower starts some of its processes in sessions of their own."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    parents = dict(map(int, line.split()) for line in table.splitlines())
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found


class Deployment:
    def __init__(self, folder):
        self.folder, self.port, self.processes = folder, free_port(), {}
        self.app = copy_app(folder / "app")
        (folder / "home").mkdir()
        (folder / "home" / "config.toml").write_text(
            f'[superlink.test]\naddress = "127.0.0.1:{self.port}"\ninsecure = true\n'
        )

    def start(self, name, *command, home=None):
        environment = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(self.folder / (home or f"home-{name}")),
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log
            )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def start_link(self):
        self.start("link", "flower-superlink", "--insecure", f"--port={self.port}")

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(listens)

    def start_node(self, config):
        path = self.folder / f"{config['name']}.toml"
        path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items()))
        flags = [f"--superlink=127.0.0.1:{self.port}", f"--port={free_port()}"]
        self.start(config["name"], "flower-supernode", "--insecure", *flags, "--node-config", path)

    def submit(self, name, **config):
        config["out"] = str(self.folder / name)
        words = " ".join(f"{key}={value!r}" for key, value in config.items())
        self.start(
            name, "flwr", "run", self.app, "test", "--stream", "--run-config", words, home="home"
        )

    def finished(self, name):
        self.processes[name].wait(PATIENCE)
        assert (self.folder / name / "result.json").exists(), self.log(name)
        return privrec.load_run(self.folder / name)

    def kill(self, name):
        process = self.processes.pop(name)
        for pid in descendants(process.pid) if process.poll() is None else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def deployment(tmp_path):
    deployment = Deployment(tmp_path)
    yield deployment
    for name in list(deployment.processes):
        deployment.kill(name)


def test_a_secure_run_loses_a_node_and_a_second_run_gets_what_is_left(deployment, tmp_path):
    items, (north, south, west) = write_owners(tmp_path, **{"relies-on": 1})
    deployment.start_link()
    for config in north, south, west:
        deployment.start_node(config)
    job = {"items": items, "model": "popularity"}

    # The timeout is the default hour: it is Flower that reports the killed node, within a minute.
    deployment.submit("first", **job, clients=3, epsilon=3, dropouts=1, seed=0)
    wait_until(lambda: deployment.log("west").count("Receiving: train.secure") == 3)
    deployment.kill("west")  # its masks are in the others' updates, and its own update is not sent
    first = deployment.finished("first")
    [round_] = first.result["rounds"]
    assert (round_["clients"], list(round_["left_out"])) == (2, ["2"])
    assert first.privacy["for_release"]
    assert (first.privacy["dropouts"], first.privacy["masks"]) == (1, True)
    assert outside_epsilon(charges(north), 1e-5) == pytest.approx(3, abs=1e-3)
    assert first.privacy["epsilon"] == pytest.approx(3)
    assert first.metrics == {}
    # Masks that had not cancelled would leave values of the order of the fixed-point bound.
    assert max(abs(values).max() for values in first.release.state.values()) < 1000
    liked = privrec_command(
        "recommend", first.folder, "--liked", first.release.catalogue.item_ids[0]
    )
    assert (liked.code, len(liked.out.splitlines())) == (0, 10)

    # Flower lists the killed `north` for a while yet, beside its successor.
    deployment.kill("north")
    deployment.start_node(north)
    deployment.submit("second", **job, clients=2, epsilon=4, privacy="client")
    second = deployment.finished("second")
    spent = {node["name"]: node["epsilon"] for node in second.privacy["clients"]}
    assert spent["north"] == spent["south"] < 2.5
    assert second.result["rounds"][0]["clients"] == 2
    for config in north, south:
        assert outside_epsilon(charges(config), 1e-5) == pytest.approx(4, abs=1e-3)
