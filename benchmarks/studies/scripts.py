"""The studies that only train a script and show its return."""

from benchmarks.studies.study import Settings, Study, cross

_MUJOCO = "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"
DEFAULTS = Study(
    "defaults",
    [
        *cross("ppo_continuous", {"PPO": {}}, _MUJOCO, seeds=5),
        *cross("ppo_b_mujoco", {"PPO-B": {}}, _MUJOCO),
        *cross("dice_ppo", {"DiCE": {}}, _MUJOCO),
    ],
)

_WEIGHTS = {"Weight 1": {"diversity_weight": 1.0}, "Weight 0.7": {"diversity_weight": 0.7}}
_WEIGHT_TASKS = "HalfCheetah-v5", "Reacher-v5", "benchmarks.tasks.real:Queue-v0"
DICE_WEIGHTS = Study(
    "dice-weights",
    cross("dice_ppo", _WEIGHTS, _WEIGHT_TASKS, seeds=10, total_timesteps=200_000, kl_floor=False),
)

# A lone agent gets as many updates as each agent of a team of five.
_SAC: Settings = {"num_agents": 1, "num_envs": 1, "diversity": False, "updates_per_step": 0.2}
_TEAMS = {f"DiCE-SAC, weight {x:g}": {"diversity_weight": x} for x in (0.2, 1.0)}
SAC = Study("sac", cross("dice_sac", {"SAC": _SAC} | _TEAMS, ["HalfCheetah-v5"]))

# A short run's defaults come from tuning on Pong and Breakout. Qbert played no part in that.
_GAMES = {"ALE/Pong-v5": 600_000, "ALE/Breakout-v5": 2_000_000, "ALE/Qbert-v5": 600_000}
ATARI = Study(
    "barrier-on-atari",
    [
        job
        for game, steps in _GAMES.items()
        for job in cross("ppo_b_atari", {"Barrier": {}}, [game], seeds=1, total_timesteps=steps)
    ],
)
