"""Runs, folders and callers in each other's way, and the plain errors that mistakes get."""

import json
import os
import random
import re
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import dice_ppo
import dice_sac
import ppo_b_atari
import ppo_continuous
import ppo_discrete
from benchmarks.studies import flags
from helpers import (
    ALL,
    ROOT,
    VECTOR,
    each,
    having,
    launch,
    run_python,
    same_state,
    saved,
    tiny,
    train,
)

SHORT_GAME = {"env_kwargs": {"max_num_frames_per_episode": 200}}


def stored(script, **changes):
    return train(script, run_dir="run", **(SHORT_GAME if script is ppo_b_atari else {}) | changes)


@having("Run")
def test_a_stale_or_foreign_checkpoint_never_overwrites_a_run(script):
    stored(script)
    args, stale = script.read_checkpoint("run", total_timesteps=64)
    script.resume("run", total_timesteps=48)  # The old job goes on, and stops before we lock.
    train(script, run_dir="other", seed=2)
    for folder in "run", "other":
        before = Path(folder, "checkpoint.pt").read_bytes()
        with pytest.raises(script.RunError, match="already holds"):
            script.train(replace(args, run_dir=folder), stale)
        assert Path(folder, "checkpoint.pt").read_bytes() == before
    assert script.train(replace(args, run_dir="fork"), stale)[1]["steps"] == 64


@having("Run")
def test_sigterm_saves_from_python_and_then_reaches_the_callers_handler(script, monkeypatch):
    log, steps_when_called = script.Run.log, []

    def log_and_stop(*arguments, **groups):
        log(*arguments, **groups)
        signal.raise_signal(signal.SIGTERM)

    def handler(*_):
        steps_when_called.append(saved("run")["counters"][0])

    monkeypatch.setattr(script.Run, "log", log_and_stop)
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            stored(script)
    finally:
        assert signal.signal(signal.SIGTERM, before) is handler
    assert steps_when_called == [32 if script is dice_sac else 16]


@having("Run")
def test_ctrl_c_at_the_first_line_leaves_a_folder_that_works_both_ways(script, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(script, "print", lambda *_, **__: signal.raise_signal(2), raising=False)
        stored(script)
    shutil.copytree("run", "copy")
    assert script.resume("copy")[1]["finished"] and stored(script)[1]["finished"]


@having("read_checkpoint")
def test_env_kwargs_are_merged_with_the_runs(script):
    train(script, "Counter", {"ending": "never"}, run_dir="run")
    assert script.evaluate("run", episodes=1, env_kwargs={"max_episode_steps": 20}) == [20]


@each(VECTOR)
@pytest.mark.parametrize("change", [{"norm_obs": False}, {"activation": "relu"}], ids=str)
def test_evaluation_refuses_what_would_change_the_agent(script, change, command):
    stored(script, activation="tanh")
    code, said = command(script, "--evaluate", "run", *flags(change))
    assert code and f"--{next(iter(change)).replace('_', '-')} cannot change" in said
    with pytest.raises(script.RunError, match="cannot change"):
        script.load("run", **change)


def test_a_tilde_is_the_home_folder(command, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    settings = tiny(ppo_discrete, env_id="CartPole-v1", env_kwargs={})
    assert command(ppo_discrete, *flags(settings), "--run-dir=~/x")[0] == 0
    assert command(ppo_discrete, "--resume=~/x")[0] == 0
    assert command(ppo_discrete, "--evaluate=~/x", "--video=~/a.gif")[0] == 0
    assert {x.name for x in Path("home").iterdir()} == {"x", "a.gif"} and not Path("~").exists()


@pytest.mark.parametrize("how", ["--evaluate", "--resume"])
@pytest.mark.parametrize("module", ["gift.notes", "gift", "notes"])
def test_code_in_a_run_folder_runs_only_if_it_is_named(how, module, command, monkeypatch):
    train(ppo_discrete, env_id="CartPole-v1", env_kwargs={}, run_dir="gift")
    checkpoint, mark = saved("gift"), Path("ran").absolute()
    env_id = checkpoint["settings"]["env_id"] = f"{module}:CartPole-v1"
    torch.save(checkpoint, "gift/checkpoint.pt")
    name = "__init__.py" if module == "gift" else "notes.py"
    Path("gift", name).write_text(f"open({str(mark)!r}, 'w').close()")
    folder = Path("gift").absolute()
    if module == "notes":
        monkeypatch.chdir(folder)
    code, said = command(ppo_discrete, how, folder)
    assert code and f"--env-id {env_id}" in said and not mark.exists()
    try:
        assert command(ppo_discrete, how, folder, "--env-id", env_id)[0] == 0 and mark.exists()
    finally:
        for name in "gift", module:
            sys.modules.pop(name, None)


def test_another_module_is_named_before_it_runs():
    Path("mine.py").write_text("print('running', flush=True)")
    train(ppo_discrete, env_id="CartPole-v1", env_kwargs={}, run_dir="run")
    checkpoint = saved("run")
    checkpoint["settings"]["env_id"] = "mine:CartPole-v1"
    torch.save(checkpoint, "run/checkpoint.pt")
    code, output = run_python(ppo_discrete.__file__, "--evaluate", "run")
    assert code == 0 and output.index("'mine'") < output.index("running")


def test_tensorboards_own_server_shows_every_episode():
    sizes = {"num_envs": 16, "num_steps": 100, "total_timesteps": 6400}
    train(ppo_continuous, env_id="Pendulum-v1", env_kwargs={}, run_dir="logs/run", **sizes)
    words = ["--logdir", "logs", "--host", "127.0.0.1", "--port", "0", "--load_fast", "true"]
    with launch("-m", "tensorboard.main", *words, start_new_session=True) as server:
        try:
            lines = (re.search(r"http://127.0.0.1:\d+", line) for line in server.stdout)
            address, points = next(filter(None, lines))[0], []
            query = "/data/plugin/scalars/scalars?run=run&tag=charts/episodic_return"
            for _ in range(100):  # Until the server has read the file.
                with (
                    suppress(OSError),
                    build_opener(ProxyHandler({})).open(address + query) as page,
                ):
                    points = json.load(page)
                if points and points[-1][1] == 6400:
                    break
                time.sleep(0.2)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert len({step for _, step, _ in points}) == 32


def test_settings_show_in_tensorboard_as_they_were_typed():
    text = "a|b __c__ *d* ``` <e> C:\\f é"
    train(ppo_discrete, kwargs={"label": text}, run_dir="run")
    (event,) = EventAccumulator("run").Reload().Tensors("settings/text_summary")
    page = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert f"label: {text.replace('<e>', '&lt;e&gt;')}" in page and "vf_coef: 0.5\n" in page


@having("read_checkpoint")
def test_plain_errors_from_python(script):
    stored(script)
    Path("folder.gif").mkdir()
    Path("blocked/checkpoint.pt").mkdir(parents=True)
    for call, message in [
        (lambda: script.resume("run", total_steps=64), "no setting total_steps"),
        (lambda: script.evaluate("run", episode=1), "no setting episode"),
        (lambda: train(script, learning_rate="3e-4"), "--learning-rate must be .* '3e-4'"),
        (lambda: train(script, compile="false"), "--compile must be True or False"),
        (lambda: train(script, env_id=lambda: None), "gym.register"),
        (lambda: train(script, env_kwargs="a=1"), "--env-kwargs must be a dict"),
        (lambda: script.evaluate("run", video="folder.gif"), "--video"),
        (lambda: script.load("blocked"), "cannot read"),
    ]:
        with pytest.raises(script.RunError, match=message) as caught:
            call()
        assert str(caught.value).count("\n") < 2


@pytest.mark.parametrize("option", [{"frameskip": 0}, {"stack_num": 0}, {"img_width": 20}], ids=str)
def test_atari_options_that_cannot_work(option):
    with pytest.raises(ppo_b_atari.RunError, match=f"--env-kwargs {next(iter(option))}"):
        train(ppo_b_atari, env_kwargs=option)


@each(VECTOR)
def test_a_network_too_large_for_memory(script):
    with pytest.raises(script.RunError, match=r"--hidden-size.* GB"):
        train(script, hidden_size=10**6)


def test_a_team_too_large_for_memory():
    sizes = {"num_agents": 2000, "num_envs": 2000, "total_timesteps": 10**6}
    with pytest.raises(dice_ppo.RunError, match=r"--num-agents.* GB"):
        train(dice_ppo, num_steps=16, **sizes)


def test_a_package_that_is_missing_behind_the_prefix(command):
    Path("needy.py").write_text("import no_such_simulator")
    code, said = command(ppo_discrete, "--env-id", "needy:Env-v0")
    assert code and "no_such_simulator" in said and "pip install" in said


def test_a_disk_that_fills_up_under_the_log_costs_two_lines_and_no_checkpoint():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (130_000, 130_000))"
    program = (
        f"import sys; sys.path.append({str(ROOT)!r}); import ppo_discrete as x; {limit}; x.main()"
    )
    words = flags(tiny(ppo_discrete, "Counter", total_timesteps=10**5, run_dir="run"))
    code, output = run_python("-c", program, *words)
    assert code == 1 and len(output.splitlines()) == 2, output
    assert "cannot write to run" in output
    assert ppo_discrete.resume("run", total_timesteps=saved("run")["counters"][0] + 32)[1][
        "finished"
    ]


@having("read_checkpoint")
def test_evaluation_leaves_the_callers_random_state_alone(script):
    def draws():
        return torch.rand(1).item(), np.random.random(), random.random()

    stored(script)
    script.seed_everything(7)
    expected = draws()
    script.seed_everything(7)
    script.evaluate("run", episodes=1, sample=True)
    assert draws() == expected


@each(ALL)
def test_a_format_1_run_keeps_its_behaviour_through_a_resume(script):
    shutil.copytree(ROOT / "tests/fixtures/format-1" / script.SCRIPT, "run")
    script.resume("run", total_timesteps=64)
    assert saved("run")["format"] == 2
    assert saved("run")["settings"].items() >= script._FORMAT_1_SETTINGS.items()
    if script is dice_sac:
        far = torch.tensor([1000.0])
        assert script.load("run").normaliser(far) is far


@each(ALL)
def test_a_loaded_agent_goes_on_from_what_it_knows(script, monkeypatch):
    trained, _ = stored(script)
    agent, args = script.load("run"), replace(script.read_checkpoint("run")[0], learning_rate=1e-12)
    if script is ppo_b_atari:
        envs = script.make_games(args, args.num_envs)
    else:
        envs = script.vectorise(lambda: script.make_env(args), agent, args)
    if script is dice_sac:
        monkeypatch.setattr(torch.Tensor, "uniform_", None)  # No random warm-up.
    assert [x.steps for x in script.learn(agent, envs, args)][-1] == 32
    torch.testing.assert_close(agent.actor.state_dict(), trained.actor.state_dict())
    assert same_state(script.load("run").state_dict(), trained.state_dict())
