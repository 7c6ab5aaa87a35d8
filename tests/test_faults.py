"""Runs that are cut short leave a checkpoint that loads and resumes."""

import os
import random
import resource
import signal
import time
from pathlib import Path

import pytest
import torch

import dice_sac
import ppo_discrete
from benchmarks.studies import flags
from helpers import ALL, VECTOR, curve, each, having, launch, same_state, saved, tiny, train

# The script's own main, but saving after every iteration, so that signals often meet a write.
EAGER_SAVER = """
import sys; sys.path.insert(0, {folder!r}); import {name} as script
log = script.Run.log
def log_and_save(run, *args, **kwargs):
    log(run, *args, **kwargs); run.save(); print("saved", flush=True)
script.Run.log = log_and_save
script.main()
"""


def assert_resumes(script, folder="run"):
    steps = saved(folder)["counters"][0]
    _, result = script.resume(folder, total_timesteps=steps + 32)
    assert result["steps"] == steps + 32
    points = [step for step, _ in curve(folder, "charts/SPS")]
    stride = 200 if script is dice_sac else 16
    assert points == [*range(stride, steps + 32, stride), steps + 32]
    return steps


def interrupt(script, number, **settings):
    program = EAGER_SAVER.format(folder=str(Path(script.__file__).parent), name=script.SCRIPT)
    words = flags(tiny(script, run_dir="run", total_timesteps=10**5, **settings))
    with launch("-c", program, *words, start_new_session=True) as process:
        try:
            assert "saved\n" in iter(process.stdout.readline, "")
            time.sleep(random.Random(f"{script.SCRIPT}{number}").uniform(0, 0.3))
            os.killpg(process.pid, number)  # The whole group, as a terminal or a cluster does.
            output, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    if number != signal.SIGKILL:
        assert process.returncode == 130, output
        assert "--resume" in output and "Traceback" not in output
    assert assert_resumes(script) > 0


@having("Run")
def test_sigterm(script):
    interrupt(script, signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda x: x.name)
def test_other_signals(number):
    """One script stands for all: the code that tells signals apart, and that saves, is shared."""
    interrupt(ppo_discrete, number)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda x: x.name)
def test_signals_with_worker_processes(number):
    # Slow steps, so that the signal comes while the trainer waits for its workers.
    interrupt(ppo_discrete, number, env="Faulty", kwargs={"pause": 0.05}, async_envs=True)


@having("Run")
def test_a_failing_write_keeps_the_last_checkpoint(script):
    train(script, run_dir="run", **{"total_timesteps": 200} if script is dice_sac else {})
    before = Path("run/checkpoint.pt").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(script.RunError, match=r"cannot write .*--resume"):
            script.resume("run", total_timesteps=400)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("run/checkpoint.pt").read_bytes() == before
    assert not list(Path("run").glob("*.tmp"))
    assert_resumes(script)


@having("make_env", among=VECTOR)
def test_an_environment_that_raises_keeps_its_traceback(script, command):
    settings = tiny(script, "Faulty", {"fault": "raise now", "at": 105}, total_timesteps=1000)
    with pytest.raises(OSError, match="a bug in the environment"):
        command(script, *flags(settings), "--run-dir", "run")
    assert assert_resumes(script) == (200 if script is dice_sac else 208)


@having("make_env", among=VECTOR)
def test_a_bug_in_a_constructor_keeps_its_traceback(script):
    with pytest.raises(TypeError, match="a bug in the constructor"):
        train(script, "Faulty", {"fault": "constructor"})


@each(ALL)
def test_nan_in_the_loss_leaves_the_last_good_checkpoint(script, monkeypatch):
    agent, _ = train(script, run_dir="run")
    adam = script.TeamAdam if hasattr(script, "TeamAdam") else script.Adam
    gradient = adam.gradient
    monkeypatch.setattr(adam, "gradient", lambda self, loss: gradient(self, loss * torch.nan))
    with pytest.raises(script.RunError, match="loss became NaN"):
        script.resume("run", total_timesteps=64)
    assert same_state(script.load("run").state_dict(), agent.state_dict())


@having("Run")
def test_ctrl_c_waits_until_the_log_is_written(script, monkeypatch):
    add_scalar = script.SummaryWriter.add_scalar

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        add_scalar(*arguments)

    monkeypatch.setattr(script.SummaryWriter, "add_scalar", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(script, run_dir="run")
    assert curve("run", "charts/SPS")[-1][0] == saved("run")["counters"][0] > 0
