"""`ppolab train`: the script's own training, with tests, a best agent and tracking."""

import json
import shlex
import sys
from pathlib import Path

import pytest

import ppo_discrete
from helpers import ALL, ROOT, curve, each, run_python, same_state, saved, tiny, train
from ppolab.scripts import flags
from ppolab.summaries import find_summaries


def words(script=ppo_discrete, **changes):
    return "--", *flags(tiny(script, run_dir="run", **changes))


def scripted(monkeypatch, scores):
    """Has an agent test at the score that its step is given here."""

    def evaluate(folder, *_, **__):
        if (score := scores[saved(folder)["counters"][0]]) is None:
            raise KeyboardInterrupt
        return [score]

    monkeypatch.setattr(ppo_discrete, "evaluate", evaluate)


@each(ALL)
def test_tests_do_not_change_the_training_and_the_best_is_an_ordinary_run(script, ppolab):
    short = {"env_kwargs": {"max_num_frames_per_episode": 100}} if "atari" in script.SCRIPT else {}
    short |= {"total_timesteps": 400} if "sac" in script.SCRIPT else {}
    stock = script.Run
    options = "--test-every", 16, "--episodes", 1
    code, said = ppolab("train", f"{script.SCRIPT}.py", *options, *words(script, **short))
    assert code == 0 and script.Run is stock, said
    train(script, run_dir="plain", **short)
    assert same_state(saved("run")["state"]["agent"], saved("plain")["state"]["agent"])
    tests = curve("run", "test/return")
    assert len(tests) >= 2 and tests[-1][0] == saved("run")["counters"][0]
    again = script.evaluate("run/best", 1, seed=1 + 10**6)
    assert again == pytest.approx([max(score for _, score in tests)], abs=1e-4)
    assert [bool(run["curves"]) for run in find_summaries(Path("run"))] == [True]


def test_the_best_is_kept_and_a_score_stops_the_run(ppolab, monkeypatch):
    scripted(monkeypatch, {32: 1, 64: 5, 96: 2, 128: 7, 160: 9})
    run = "train", "ppo_discrete.py", "--test-every", 32
    code, said = ppolab(*run, "--stop-at", 7, *words(total_timesteps=160))
    assert code == 0 and "Stopped at step 128" in said
    assert curve("run", "test/return") == [(32, 1), (64, 5), (96, 2), (128, 7)]
    assert saved("run")["counters"][0] == saved("run/best")["counters"][0] == 128
    assert "Stopped at step 128" in ppolab(*run, "--stop-at", 7, "--", "--resume", "run")[1]


def test_a_stopped_run_resumes_and_keeps_its_best(ppolab, monkeypatch):
    scores = {16: -5, 32: -1, 48: None, 64: -3, 80: -2}
    scripted(monkeypatch, scores)
    run = "train", "ppo_discrete.py", "--test-every", 16
    assert ppolab(*run, *words(total_timesteps=80))[0] == 130
    best = Path("run/best/checkpoint.pt").read_bytes()
    code, said = ppolab(*run, "--", "--resume", "run")
    assert code == 0 and "The best test return is -1.00" in said
    assert saved("run")["counters"][0] == 80 and saved("run/best")["counters"][0] == 32
    assert Path("run/best/checkpoint.pt").read_bytes() == best
    assert [step for step, _ in curve("run", "test/return")] == [16, 32, 64, 80]


def test_a_best_agent_that_was_trained_further_is_not_written_over(ppolab):
    run = "train", "ppo_discrete.py", "--stop-at", 1e9
    assert ppolab(*run, *words())[0] == 0
    ppo_discrete.resume("run/best", total_timesteps=64)
    code, said = ppolab(*run, "--", "--resume", "run", "--total-timesteps", 48)
    assert code == 1 and "holds a run of its own" in said
    assert saved("run/best")["counters"][0] == 64


def test_an_edited_copy_is_tracked_offline_and_its_printed_command_works():
    source = (ROOT / "ppo_discrete.py").read_text("utf-8")
    Path("my edit.py").write_text(source.replace("    seed:", "    mine: int = 0\n    seed:", 1))
    env = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "SDL_AUDIODRIVER": "dummy"}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(Path.cwd())}
    settings = *words(env_id="CartPole-v1", env_kwargs={}), "--mine", 7
    options = "--test-every", 16, "--track", "our-project"
    code, said = run_python("-m", "ppolab", "train", "my edit.py", *options, *settings, env=env)
    assert code == 0, said
    assert json.loads(Path("run/best/result.json").read_text())["settings"]["mine"] == 7
    [log] = Path("run").glob("wandb/offline-run-*/*.wandb")
    assert Path("run/wandb-id.txt").read_text() in log.name
    for text in "our-project", "losses/entropy", "test/return", "global_step", "mine":
        assert text.encode() in log.read_bytes()
    [film] = [line for line in said.splitlines() if "ppolab film" in line]
    code, said = run_python("-m", *shlex.split(film.removeprefix("python -m ")), env=env)
    assert code == 0 and Path("best.gif").exists(), said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("typo.py", "there is no script typo.py"),
        ("notes.txt", "not one of the six scripts"),
        ("ppo_discrete.py --test-every 0", "1 or more"),
        ("ppo_discrete.py --stop-at nan", "a number"),
        ("ppo_discrete.py --track x", "pip install wandb"),
        ("ppo_discrete.py -- --gamma 2", "--gamma must be"),
    ],
)
def test_bad_commands_get_a_line_and_leave_nothing(line, message, ppolab, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    Path("notes.txt").touch()
    code, said = ppolab("train", *line.split())
    assert code == 1 and message in said and len(said.splitlines()) <= 2
    assert not Path("runs").exists()
