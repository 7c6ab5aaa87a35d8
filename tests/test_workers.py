"""--workers: the same run on more cores, and a clean end whatever goes wrong."""

import multiprocessing
import os
import signal
import time
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

import dice_ppo
import ppo_continuous
import ppo_discrete
import toy_envs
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
        ("killed", ppo_continuous.RunError, "killed"),
    ],
)
def test_a_worker_that_fails_ends_the_run_with_the_cause(how, kind, message, setting):
    kwargs = {"how": how, "spare": os.getpid()}
    with pytest.raises(kind, match=message) as caught:
        train(ppo_continuous, "Doomed", kwargs, total_timesteps=96, run_dir="run", **setting)
    assert how == "killed" or "toy_envs.py" in caught.value.__notes__[0]
    assert how == "constructor" or saved("run")["counters"][0] == 32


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


def spread(make, workers=2, **changes):
    args = ppo_continuous.Args(**tiny(ppo_continuous, workers=workers, **changes))
    agent = ppo_continuous.Agent(make(), args)
    envs = ppo_continuous.vectorise(make, agent, args, spread=ppo_continuous.Workers)
    return agent, closing(envs), args


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_are_an_ordinary_vector_environment(workers):
    agent, context, args = spread(toy_envs.Counter, workers, num_envs=3, total_timesteps=72)
    with context as envs:
        assert envs.single_action_space == toy_envs.SPACES["box"]
        assert envs.action_space.shape == envs.observation_space.shape == (3, 1)
        counted = gym.wrappers.vector.RecordEpisodeStatistics(envs)
        paid = []
        for progress in ppo_continuous.learn(agent, counted, args):
            paid.append(progress.reward.mean(0).tolist())
            envs.set_attr("pay", [3.0, [1, 2, 3], 0][len(paid) - 1])
        assert paid == [[1, 1, 1], [3, 3, 3], [1, 2, 3]]
        assert set(counted.length_queue) == {3}
        assert envs.get_attr("pay") == (0, 0, 0)
        with pytest.raises(AttributeError):
            envs.get_attr("nothing")
        with pytest.raises(ValueError, match="3"):
            envs.set_attr("pay", [1, 2])
        assert envs.reset(seed=0)[0].shape == (3, 1)


def test_reset_options_and_frames_come_through_and_call_keeps_its_meaning():
    class Shown(toy_envs.Counter):
        def reset(self, *, seed=None, options=None):
            self.frame = seed, options
            return super().reset()

        def render(self):
            return self.frame

    with spread(Shown, num_envs=3)[1] as envs:
        envs.reset(seed=5, options={"a": 1})
        assert envs.render() == tuple((seed, {"a": 1}) for seed in (5, 6, 7))
        obs, *_ = envs.call("step", [{"actions": np.zeros((n, 1))} for n in (2, 1)])
        assert obs.tolist() == [[1], [1], [1]]


def test_learn_goes_on_after_a_ctrl_c():
    trainer, stops = os.getpid(), iter([False, True])

    class Interrupted(toy_envs.Counter):
        def step(self, action):
            if os.getpid() == trainer and next(stops, False):
                raise KeyboardInterrupt
            return super().step(action)

    agent, context, args = spread(Interrupted)
    with context as envs:
        with pytest.raises(KeyboardInterrupt):
            list(ppo_continuous.learn(agent, envs, args))
        assert [x.returns for x in ppo_continuous.learn(agent, envs, args)] == [[3] * 4, [3] * 6]


def test_a_clean_finish_closes_every_environment_however_slow():
    trainer = os.getpid()

    class Slow(toy_envs.Counter):
        def close(self):
            time.sleep(0 if os.getpid() == trainer else 1)
            Path(f"closed-{os.getpid()}-{id(self)}").touch()

    with spread(Slow, num_envs=7)[1]:
        pass
    assert len(list(Path().glob("closed-*"))) == 7


SPAWNER = f"""
import multiprocessing, sys
sys.path.append({str(Path(ppo_discrete.__file__).parent)!r})
import gymnasium as gym, toy_envs
from ppo_discrete import Args, train
multiprocessing.set_start_method("spawn", force=True)
def make(pay):
    return gym.wrappers.TransformReward(toy_envs.Counter("discrete"), lambda x: pay * x)
gym.register("Pay-v0", make, kwargs={{"pay": 1}})
if GUARD:
    gym.register("Pay-v0", make, kwargs={{"pay": 5}})
    args = Args("Pay-v0", total_timesteps=16, num_envs=2, num_steps=8, workers=2)
    print("return", train(args)[1]["reward_all"])
"""


@pytest.mark.parametrize(
    ("guard", "ending"),
    [('__name__ == "__main__"', "return 15.0"), ("True", 'under if __name__ == "__main__":')],
    ids=["guard", "none"],
)
def test_under_spawn_ids_reach_the_workers_and_a_missing_guard_is_named(guard, ending):
    Path("program.py").write_text(SPAWNER.replace("GUARD", guard))
    _, output = run_python("program.py")
    assert output.strip().endswith(ending), output
