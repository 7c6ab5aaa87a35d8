"""Our defaults against Stable-Baselines3's (SB3), on the small tasks that people try first.

Each side gets a task's budget of steps. SB3 rounds it up to whole rollouts, and we round it down.
SB3 has no use for Taxi's action mask, which we use.
"""

from typing import NamedTuple

from benchmarks.studies import players
from benchmarks.studies.study import Job, Settings, Study
from benchmarks.studies.tables import spread, verdict
from ppolab.text import markdown


class Task(NamedTuple):
    env_id: str
    script: str
    steps: int
    held_out: bool = False  # The defaults were chosen without a run on it.


_DISCRETE, _CONTINUOUS = "ppo_discrete", "ppo_continuous"
TASKS = {
    "CartPole": Task("CartPole-v1", _DISCRETE, 30_000),
    "Acrobot": Task("Acrobot-v1", _DISCRETE, 40_000, held_out=True),
    "MountainCar": Task("MountainCar-v0", _DISCRETE, 100_000),
    "FrozenLake": Task("FrozenLake-v1", _DISCRETE, 30_000),
    "Taxi": Task("Taxi-v4", _DISCRETE, 60_000, held_out=True),
    "DoorKey": Task("minigrid:MiniGrid-DoorKey-5x5-v0", _DISCRETE, 30_000),
    "LavaGap": Task("minigrid:MiniGrid-LavaGapS6-v0", _DISCRETE, 30_000, held_out=True),
    "Harvest": Task("benchmarks.tasks.toy:Harvest-v0", _DISCRETE, 80_000),
    "LunarLander": Task("LunarLander-v3", _DISCRETE, 200_000),
    "Dial": Task("benchmarks.tasks.toy:Dial-v0", _CONTINUOUS, 20_000),
    "Pendulum": Task("Pendulum-v1", _CONTINUOUS, 100_000),
    "MountainCarContinuous": Task("MountainCarContinuous-v0", _CONTINUOUS, 100_000),
    "LunarLanderContinuous": Task("LunarLanderContinuous-v3", _CONTINUOUS, 100_000),
    "BipedalWalker": Task("BipedalWalker-v3", _CONTINUOUS, 100_000, held_out=True),
    "InvertedPendulum": Task("InvertedPendulum-v5", _CONTINUOUS, 20_000),
    "InvertedDoublePendulum": Task("InvertedDoublePendulum-v5", _CONTINUOUS, 50_000, held_out=True),
    "Reacher": Task("Reacher-v5", _CONTINUOUS, 60_000, held_out=True),
    "Pusher": Task("Pusher-v5", _CONTINUOUS, 100_000, held_out=True),
    "Swimmer": Task("Swimmer-v5", _CONTINUOUS, 200_000),
    "Hopper": Task("Hopper-v5", _CONTINUOUS, 100_000),
    "Walker2d": Task("Walker2d-v5", _CONTINUOUS, 100_000),
    "HalfCheetah": Task("HalfCheetah-v5", _CONTINUOUS, 100_000),
    "Inventory": Task("benchmarks.tasks.real:Inventory-v0", _CONTINUOUS, 100_000),
    "Queue": Task("benchmarks.tasks.real:Queue-v0", _CONTINUOUS, 100_000),
    "Battery": Task("benchmarks.tasks.real:Battery-v0", _CONTINUOUS, 100_000, held_out=True),
    "Dosing": Task("benchmarks.tasks.real:Dosing-v0", _CONTINUOUS, 100_000, held_out=True),
}
IN_REAL_UNITS = "Inventory", "Queue", "Battery", "Dosing"
_FOR_SB3: dict[str, Settings] = {
    # VecNormalize refuses a Discrete observation, which SB3 makes one-hot by itself.
    "FrozenLake": {"norm_obs": False},
    "Taxi": {"norm_obs": False},
    "DoorKey": {"one_hot": True},
    "LavaGap": {"one_hot": True},
    **{name: {"rescale": True} for name in IN_REAL_UNITS},
}


def settings_of(name: str) -> Settings:
    return {"env_id": TASKS[name].env_id, "total_timesteps": TASKS[name].steps}


def _jobs(name: str) -> list[Job]:
    settings, options = settings_of(name), _FOR_SB3.get(name, {})
    scripts = {"PPO": TASKS[name].script}
    jobs = [
        Job("SB3", name, seed, "stable_baselines3", settings, players.sb3, options)
        for seed in (1, 2, 3)
    ]
    if name in IN_REAL_UNITS:
        scripts |= {"PPO-B": "ppo_b_mujoco", "DiCE": "dice_ppo"}
        task = {"env_id": TASKS[name].env_id}
        jobs.append(Job("A simple rule", name, 1, "benchmarks.tasks.real", task, players.rule))
    for variant, script in scripts.items():
        jobs += [Job(variant, name, seed, script, settings, players.ours) for seed in range(1, 6)]
    return jobs


STUDY = Study("everyday", [job for name in TASKS for job in _jobs(name)])


def _label(name: str) -> str:
    return f"{name} (held out)" if TASKS[name].held_out else name


def table() -> str:
    """Our PPO against SB3's, and then the totals."""
    rows, verdicts, gaps = [], [], []
    for name, scores in STUDY.scores().items():
        ours, theirs = scores["PPO"], scores["SB3"]
        judged = verdict(ours, theirs)
        rows.append([_label(name), f"{TASKS[name].steps:,}", spread(ours), spread(theirs), judged])
        if judged:
            verdicts.append(judged)
            gaps.append(ours.mean() - theirs.mean())
    totals = (
        f"PPO is better on {verdicts.count('better')} of {len(gaps)} tasks and worse on "
        f"{verdicts.count('worse')}, with the higher mean on {sum(x > 0 for x in gaps)}."
    )
    return markdown(["Task", "Steps", "PPO", "SB3", "Verdict"], rows) + "\n\n" + totals


def rules_table() -> str:
    scores = STUDY.scores()
    variants = "PPO", "PPO-B", "DiCE", "A simple rule"
    rows = [[_label(name), *(spread(scores[name][x]) for x in variants)] for name in IN_REAL_UNITS]
    return markdown(["Task", *variants], rows)
