"""`ppolab film`, and the trained agents that come with the project."""

import importlib
import json
import re
import shlex
import shutil
import sys
from pathlib import Path
from statistics import mean

import av
import gymnasium as gym
import numpy as np
import pygame
import pytest
import tyro
from PIL import Image

import ppo_discrete
import toy_envs
from helpers import ALL, ROOT, each, train


class Lamp(toy_envs.Counter):
    """Its picture has odd sides, and grows redder with each of its three steps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, actions, render_mode=None, broken=False):
        super().__init__(actions=actions)
        self.render_mode, self.broken, self.frames = render_mode, broken, 0

    def render(self):
        self.frames += 1
        if self.broken and self.frames > 2:
            raise ValueError("no lens")
        return np.full((15, 21, 3), (30 * self.frames, 0, 0), np.uint8)


gym.register("Lamp-v0", Lamp, disable_env_checker=True)


def lamp_run(script=ppo_discrete):
    train(script, run_dir="run", env_id="Lamp-v0")


@each(ALL)
def test_every_script_is_filmed(script, ppolab):
    if script.SCRIPT == "ppo_b_atari":
        train(script, run_dir="run", env_kwargs={"max_num_frames_per_episode": 100})
    else:
        lamp_run(script)
    code, said = ppolab("film", "run", "out.mp4")
    assert code == 0, said
    with av.open("out.mp4") as movie:
        assert len([*movie.decode(video=0)]) == 1 + int(re.search(r"in (\d+) steps", said)[1])


@pytest.mark.parametrize("name", ["a $b: é.MP4", "out.gif"])
def test_a_film_has_every_frame_of_every_episode_at_the_environments_pace(name, ppolab):
    lamp_run()
    assert ppolab("film", "run", name, "--episodes", 2)[0] == 0
    with Path(name).open("rb") as file, av.open(file) as movie:
        frames = [*movie.decode(video=0)]
    reds = [frame.to_ndarray(format="rgb24")[5, 5, 0] for frame in frames]
    assert reds == pytest.approx(range(30, 241, 30), abs=6)
    assert frames[-1].time == pytest.approx(7 / 20)


def test_the_window_shows_the_frames_until_it_is_closed(ppolab, monkeypatch):
    lamp_run()
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown = []

    def flip():
        shown.append(pygame.display.get_surface().get_at((20, 14)).r)
        if len(shown) == 3:
            pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setattr(pygame.display, "flip", flip)
    assert ppolab("film", "run", "--live")[0] == 0 and shown == [30, 60, 90]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("typo out.gif", "Give the folder of a run"),
        ("damaged out.gif", "damaged"),
        ("run out.avi", ".mp4 or .gif"),
        ("run", ".mp4 or .gif"),
        ("run old.gif", "a new file"),
        ("run no/out.gif", "a folder that exists"),
        ("run out.gif --episodes 0", "1 or more"),
        ("run out.mp4", "pip install av"),
        ("run out.gif --env-kwargs broken=true", "no lens"),
        ("run out.gif --env-id toy_envs:Counter-v0 --env-kwargs actions=discrete", "render mode"),
        ("run out.gif --script ppo_continuous.py", "written by ppo_discrete.py"),
    ],
)
def test_bad_commands_get_a_line_and_change_nothing(line, message, ppolab, monkeypatch, capsys):
    lamp_run()
    capsys.readouterr()
    monkeypatch.setitem(sys.modules, "av", None)
    Path(shutil.copytree("run", "damaged"), "checkpoint.pt").write_text("half")
    Path("old.gif").write_text("mine")
    code, said = ppolab("film", *line.split())
    assert code == 1 and message in said and len(said.splitlines()) <= 2
    assert not [*Path().glob("out.*")] and Path("old.gif").read_text() == "mine"


def test_a_script_in_the_runs_folder_runs_only_if_it_is_named(ppolab, monkeypatch):
    lamp_run()
    Path("run/ppo_discrete.py").write_text("raise SystemExit('It ran.')")
    monkeypatch.chdir("run")
    assert ppolab("film", ".", "out.gif")[0] == 0 and Image.open("out.gif").n_frames == 4
    assert "It ran." in ppolab("film", ".", "--live", "--script", "ppo_discrete.py")[1]


AGENTS = ROOT / "agents"
LISTED = re.findall(
    r"\| `([\w-]+)` \| `python (.*?)` \| (\S+) ", (AGENTS / "README.md").read_text("utf-8")
)


def test_the_agents_are_all_listed_and_small():
    assert {x.parent.name for x in AGENTS.glob("*/checkpoint.pt")} == {x[0] for x in LISTED}
    assert len(LISTED) == 5
    assert sum(x.stat().st_size for x in AGENTS.rglob("*") if x.is_file()) < 2e6


@pytest.mark.parametrize(("name", "line", "score"), LISTED, ids=[x[0] for x in LISTED])
def test_a_listed_agent_comes_from_its_command_and_plays_well(name, line, score, capsys):
    file, *words = shlex.split(line)
    script = importlib.import_module(file.removesuffix(".py"))
    settings = json.loads((AGENTS / name / "result.json").read_text())["settings"]
    typed = vars(tyro.cli(script.Command, args=words).args)
    named = {x[2:].replace("-", "_") for x in words if x.startswith("--")} | {"env_id"}
    assert all(typed[key] == settings[key] for key in named & typed.keys())
    # Another CPU's rounding gives other episodes.
    assert mean(script.evaluate(AGENTS / name, 3)) > float(score) - 0.5 * abs(float(score))
    assert "does not act" not in capsys.readouterr().err
