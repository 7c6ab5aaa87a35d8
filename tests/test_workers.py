"""--workers: the same run on more cores, and a clean end whatever goes wrong."""

import multiprocessing
import os
import signal
from pathlib import Path

import psutil
import pytest

import dice_ppo
import ppo_continuous
import ppo_discrete
from benchmarks.studies import flags
from helpers import VECTOR, each, launch, run_python, same_state, saved, tiny, train


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    assert not multiprocessing.active_children()


@each(VECTOR)
def test_any_number_of_workers_gives_the_same_weights(script):
    settings = {"kwargs": {"max_episode_steps": 3}, "num_envs": 4, "total_timesteps": 64}
    alone, *others = (train(script, workers=n, **settings)[0].state_dict() for n in (1, 2, 3, 9))
    assert all(same_state(alone, other) for other in others)


@pytest.mark.parametrize("by", ["info", "method", "obs"])
def test_masks_come_through(by, capsys):
    runs = [train(ppo_discrete, "Gated", {"by": by}, workers=n) for n in (1, 2)]
    assert same_state(runs[0][0].state_dict(), runs[1][0].state_dict())
    assert runs[1][0].masked and runs[1][1]["reward_all"] == 10
    train(dice_ppo, "Gated", {"by": by}, workers=2)
    assert capsys.readouterr().out.count("mask is not applied") == 1


def test_a_worker_gets_no_network(monkeypatch):
    sent = []
    monkeypatch.setattr(ppo_discrete.nn.Module, "__reduce_ex__", None, raising=False)
    for script in VECTOR:
        args = script.Args(**tiny(script, workers=2))
        agent = script.Agent(script.make_env(args), args)
        make = script.functools.partial(script.make_env, args)
        script.vectorise(make, agent, args, spread=lambda make, _: sent.append(make))
    assert len(ppo_discrete.cloudpickle.loads(ppo_discrete.cloudpickle.dumps(sent))) == len(VECTOR)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_other_ways_to_start_a_process(method):
    """The script is __main__, so its classes, RunError among them, have no module to come from."""
    start = f"multiprocessing.set_start_method({method!r})\n    main()\n"
    Path("copy_of.py").write_text(
        Path(ppo_discrete.__file__).read_text()[: -len("main()\n")] + start
    )
    fault = {"shown": "three", "at": 10}  # After one rollout.
    settings = tiny(ppo_discrete, "Cue", fault, run_dir="run", workers=2)
    code, output = run_python("copy_of.py", *flags(settings))
    assert code == 1 and "(3,)" in output and "Traceback" not in output, output
    with pytest.raises(ppo_discrete.RunError):
        train(ppo_discrete, "Cue", fault, run_dir="alone")
    assert saved("run")["counters"][0] == 16
    assert same_state(saved("run")["state"]["agent"], saved("alone")["state"]["agent"])


@pytest.mark.parametrize("setting", [{"workers": 2}, {"async_envs": True}], ids=str)
@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("plain", OSError, "the true cause"),
        ("eof", EOFError, "the true cause"),
        ("two-part", RuntimeError, "TwoPartError.*the true cause"),
        ("unpicklable", RuntimeError, "the true cause"),
        ("exit", RuntimeError, "the true cause"),
        ("constructor", KeyError, "the true cause"),
        ("killed", ppo_continuous.RunError, "killed.* -9"),
    ],
)
def test_a_worker_that_fails_ends_the_run_with_the_cause(how, kind, message, setting):
    kwargs = {"how": how, "spare": os.getpid()}
    with pytest.raises(kind, match=message) as caught:
        train(ppo_continuous, "Doomed", kwargs, total_timesteps=96, run_dir="run", **setting)
    assert how == "killed" or "toy_envs.py" in caught.value.__notes__[0]
    assert saved("run")["counters"][0] == (0 if how == "constructor" else 32)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda x: x.name)
def test_workers_end_with_the_trainer_even_in_the_middle_of_a_step(number):
    settings = tiny(ppo_continuous, "Faulty", {"pause": 1000}, num_envs=3, workers=3, run_dir="run")
    with launch(ppo_continuous.__file__, *flags(settings), start_new_session=True) as trainer:
        try:
            assert trainer.stdout.readline().startswith("Saving to")
            workers = psutil.Process(trainer.pid).children()
            trainer.send_signal(number)
            trainer.communicate(timeout=60)  # It waits for all who hold the pipe.
            psutil.wait_procs(workers, timeout=1)
            assert len(workers) == 2
            assert all(not x.is_running() or x.status() == psutil.STATUS_ZOMBIE for x in workers)
        finally:
            trainer.kill()
    assert trainer.returncode == (130 if number == signal.SIGINT else -9)
