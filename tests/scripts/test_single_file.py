"""Each script stands alone, and what they repeat is the same in all."""

import ast
import re
import runpy
import shutil
import sys
import tomllib
from collections import defaultdict
from importlib.metadata import packages_distributions
from pathlib import Path
from types import ModuleType, SimpleNamespace

import gymnasium as gym
import pytest
from torch.nn.utils import parameters_to_vector

import ppo_b_atari
import ppo_continuous
import ppo_discrete
from helpers import ALL, ROOT, each, run_python, tiny
from ppolab.runs.settings import flags
from tools import sync


def source(script):
    return Path(script.__file__).read_text("utf-8")


def test_same_name_same_source_and_no_needless_exception():
    texts = defaultdict(lambda: defaultdict(set))
    for script in ALL:
        lines = sync.read(Path(script.__file__))
        for name, place in sync.definitions(lines).items():
            texts[name][sync.family(script.SCRIPT, name)].add("".join(lines[place]))
    assert len(texts["gae"]) == 1
    for name, families in texts.items():
        assert all(len(found) == 1 for found in families.values()), f"{name} differs: make sync"
        assert len(set.union(*families.values())) == len(families), f"{name} is no exception"
    assert all(len(texts[name]) > 1 for name in [*sync.PER_SCRIPT, *sync.OWN])


def test_sync_copies_what_is_shared_and_nothing_else():
    def edit(text, *marks):
        for mark in marks:
            text = text.replace(mark, f"{mark}  # Edited.\n    # Twice.")
        return text

    everywhere, in_a_family = (
        "    carry = list(",
        "class FlatEnv(",
    )
    marks = [
        next(line for line in source(ppo_continuous).splitlines() if line.startswith(start))
        for start in (everywhere, in_a_family, "    gamma: float = ")
    ]
    for script in ALL:
        shutil.copy(script.__file__, ".")
    Path("ppo_continuous.py").write_text(edit(source(ppo_continuous), *marks))
    sync.main(Path("ppo_continuous.py"))
    for script in ALL:
        reached = {"ppo_continuous": 3, "ppo_b_mujoco": 2}.get(script.SCRIPT, 1)
        assert Path(f"{script.SCRIPT}.py").read_text() == edit(source(script), *marks[:reached])


def test_sync_copies_a_constants_extension():
    for script in ALL:
        shutil.copy(script.__file__, ".")
    edited = source(ppo_continuous).replace("NEW_RUN |= {", 'NEW_RUN |= {"more": 1, ')
    Path("ppo_continuous.py").write_text(edited)
    sync.main(Path("ppo_continuous.py"))
    assert all('{"more": 1, ' in Path(f"{x.SCRIPT}.py").read_text() for x in ALL)


def top(script):
    return source(script).partition("\n# ---- Plumbing")[0]


@each(ALL)
def test_the_top_has_no_undefined_or_unused_name(script):
    Path("top.py").write_text(top(script))
    code, output = run_python("-m", "ruff", "check", "--isolated", "--select", "F", "top.py")
    assert code == 0, output
    for name in sync.definitions(sync.read(Path("top.py"))):
        assert len(re.findall(rf"\b{name}\b", top(script))) > 1 or name in ("vectorise", "make_env")


@each(ALL)
def test_the_top_trains_alone(script, monkeypatch):
    for name in "tensorboard", "torch.utils.tensorboard", "filelock", "PIL", "tqdm", "tyro":
        monkeypatch.setitem(sys.modules, name, None)
    own = ModuleType("top")
    monkeypatch.setitem(sys.modules, "top", own)
    exec(top(script), vars(own))

    def make():
        return gym.make("CartPole-v1" if script is ppo_discrete else "Pendulum-v1", 5)

    args = own.Args(**tiny(script, total_timesteps=48))
    if script is ppo_b_atari:
        agent = own.Agent(own.make_env(args), args)
        envs = own.make_games(args, args.num_envs)
    else:
        agent = own.Agent(make(), args)
        envs = own.vectorise(make, agent, args)
    before = parameters_to_vector(agent.parameters())
    history = list(own.learn(agent, envs, args))
    assert history[-1].steps == 48 and "entropy" in history[-1].losses
    assert sum(len(x.returns) for x in history) == (0 if script is ppo_b_atari else 8)
    assert (parameters_to_vector(agent.parameters()) != before).any()
    assert not list(Path().iterdir())


@pytest.fixture(scope="module")
def distributions():
    return packages_distributions()  # It reads every installed package's list of files.


@each(ALL)
def test_the_header_lists_what_the_script_imports(script, distributions):
    header = re.search(r"# /// script\n(.*?)# ///\n", source(script), re.S)[1]
    listed = tomllib.loads(re.sub(r"(?m)^# ?", "", header))["dependencies"]
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in listed}
    for node in ast.parse(source(script)).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", node.names[0].name).split(".")[0]
            if module not in sys.stdlib_module_names:
                assert distributions[module][0].lower().replace("_", "-") in names


@each(ALL)
def test_a_copy_runs_as_a_program(script, command):
    def main():
        runpy.run_path(shutil.copy(script.__file__, "copy_of_it.py"), run_name="__main__")

    code, said = command(SimpleNamespace(SCRIPT="copy_of_it", main=main), "--help")
    assert code == 0
    assert all(flag in said for flag in ("--env-kwargs", "--resume", "--total-timesteps"))


@each([ppo_continuous, ppo_b_atari])
def test_alone_in_an_empty_folder(script, tmp_path):
    name = Path(shutil.copy(script.__file__, tmp_path)).name
    settings = tiny(script, run_dir="run")
    if script is not ppo_b_atari:
        settings |= {"env_kwargs": {}, "env_id": script.Args().env_id}
    code, output = run_python(name, *flags(settings), env={"PYTHONPATH": None})
    assert code == 0, output
    assert f"{name} --evaluate run" in output
    assert "WARN" not in output
    assert {path.name for path in tmp_path.iterdir()} == {name, "run"}
    assert len(script.evaluate("run", episodes=1)) == 1  # It acts here as in that process.


def test_installed_from_a_wheel_with_an_environment_in_the_working_folder(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(
        ROOT, project, ignore=shutil.ignore_patterns(".*", "runs", "docs", "tests", "build")
    )
    code, output = run_python("-m", "pip", "install", "--no-deps", "--target", "site", project)
    assert code == 0, output
    assert not Path("site/benchmarks").exists()
    assert {x.name for x in Path("site/bin").iterdir()} == {"ppolab", *(x.SCRIPT for x in ALL)}
    shutil.copy(ROOT / "tests/toy_envs.py", tmp_path)
    words = "site/bin/ppo_discrete", *flags(tiny(ppo_discrete))
    code, output = run_python(*words, env={"PYTHONPATH": "site"})
    assert code == 0 and "32 steps in" in output, output
