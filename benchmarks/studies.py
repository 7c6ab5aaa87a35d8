"""The named studies: which scripts, settings, tasks and seeds each one crosses."""

import importlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ppolab.launch import Program
from ppolab.scripts import ROOT, flags, older_settings
from ppolab.summaries import (
    INCIDENTAL,
    is_result,
    json_lines,
    parse_line,
    read_json,
    with_step_size,
)

SUMMARIES = ROOT / "benchmarks/results"
_EARLIER = "-earlier"  # Ends the name of a variant whose namesake has moved on to new defaults.


@dataclass(frozen=True)
class Job:
    """One run. Studies that name the same script, variant, task and seed share it."""

    script: str
    variant: str
    settings: dict[str, Any]  # Those that differ from the script's defaults.

    @property
    def name(self) -> str:
        task = self.settings["env_id"].replace("/", "-").replace(":", "-")
        return f"{self.script}/{self.variant}/{task}_{self.settings['seed']}"

    def matches(self, result: dict[str, Any]) -> bool:
        """Whether a result comes from this job's settings, given the script's defaults of today."""
        args = importlib.import_module(self.script).Args(**self.settings)
        wanted = {name: x for name, x in asdict(args).items() if name not in INCIDENTAL}
        wanted = json.loads(json.dumps(wanted))  # As a result holds them: tuples become lists.
        wanted, older = with_step_size(self.script, wanted), older_settings(self.script)
        # Of the stock tasks only Taxi gives a mask, in `info`. An older team did not look there.
        missed = older.get("action_masks") == "none" and args.env_id.startswith("Taxi")
        if wanted.get("action_masks") == "any" and ":" not in args.env_id and not missed:
            older = older | {"action_masks": "any"}
        held = with_step_size(self.script, older | result["settings"])
        return all(held.get(name) == x for name, x in wanted.items())

    def summary(self, summaries: Path = SUMMARIES) -> dict[str, Any] | None:
        """The stored summary of this run, unless there is none or it is out of date.

        A file of its own is found by its name, and a line of SCRIPT.jsonl by its settings alone.
        """
        names = self.name, self.name.replace(f"{_EARLIER}/", "/")
        runs = [read_json(summaries / f"{name}.json") for name in dict.fromkeys(names)]
        task = json.dumps(self.settings.get("env_id")).encode()  # Spares parsing most lines.
        runs += [parse_line(x) for x in json_lines(summaries / f"{self.script}.jsonl") if task in x]
        own = filter(self._made, runs)
        return max(own, key=lambda run: bool(run.get("finished")), default=None)

    def _made(self, content: Any) -> bool:
        """Whether some JSON is a result of this job."""
        if not is_result(content):
            return False
        # `matches` is slow, and one look at the numbers that the job sets rules most runs out.
        numbers = {name: x for name, x in self.settings.items() if isinstance(x, int | float)}
        numbers = {name: x for name, x in numbers.items() if name not in INCIDENTAL}
        alike = all(content["settings"].get(name) in (x, None) for name, x in numbers.items())
        return alike and self.matches(content)

    def program(self) -> Program:
        return Program(ROOT / f"{self.script}.py", flags(self.settings))


def cross(
    script: str, variants: dict[str, dict[str, Any]], tasks: Iterable[str], seeds: int = 3
) -> list[Job]:
    return [
        Job(script, variant, settings | {"env_id": task, "seed": seed})
        for task in tasks
        for variant, settings in variants.items()
        for seed in range(1, seeds + 1)
    ]


def each_with(variants: dict[str, dict[str, Any]], suffix: str, **settings: Any) -> dict[str, Any]:
    return {f"{name}-{suffix}": settings | own for name, own in variants.items()}


def shortened(variants: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return each_with(variants, "500k", total_timesteps=500_000)


def _briefly(variants: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return each_with(variants, "200k", total_timesteps=200_000)


def _raw(variants: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return each_with(variants, "raw", norm_obs=False)


def _plain_teams(variants: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {name: _PLAIN_TEAM | own for name, own in variants.items()}


def mujoco(names: str) -> list[str]:
    return [f"{name}-v5" for name in names.split()]


def atari_games() -> list[str]:
    rows = (ROOT / "benchmarks/published/ppo-b-atari.csv").read_text("utf-8").splitlines()[2:]
    return [f"ALE/{row.split(',')[0]}-v5" for row in rows]


DEFAULT: dict[str, dict[str, Any]] = {"default": {}}
RUNNERS = mujoco("HalfCheetah Hopper Walker2d")
PPO_B_TASKS = RUNNERS + mujoco("InvertedPendulum InvertedDoublePendulum Reacher Swimmer")
DICE_TASKS = RUNNERS + mujoco("Ant Humanoid")
_UNTUNED = mujoco("InvertedDoublePendulum Reacher Swimmer")  # No setting was chosen on these.
DICE_GRIDS = [f"MiniGrid-{x}-v0" for x in ("Empty-8x8", "DoorKey-5x5", "FourRooms", "UnlockPickup")]

BARRIER_AND_CLIP = DEFAULT | {"clip": {"objective": "clip"}}
OTHER_BARRIERS = {name: {"objective": name} for name in ("kl-barrier", "ratio-barrier")}
_BOTH: dict[str, dict[str, Any]] = {"barrier": {}, "clip": {"objective": "clip"}}
# ppo_b_mujoco.py without PPO's additions, and with the horizon that was tuned for that.
_PLAIN_B: dict[str, Any] = {"norm_critic": False, "critic_lr_scale": 1.0, "bound_coef": 0.0}
_PLAIN_B |= {"gamma": 0.993, "gae_lambda": 0.92}
# Atari in a short run, tuned on seed 100: "short" on Breakout, and "pong" on Pong.
_SMALL_ATARI: dict[str, Any] = {"env_kwargs": {"img_height": 60, "img_width": 60}}
_SMALL_ATARI |= {"num_steps": 64, "num_minibatches": 4, "learning_rate": 5e-4}
_ATARI_CLIP: dict[str, Any] = {"clip": {"objective": "clip", "clip_coef": 0.2}}
_SHORT_ATARI = each_with(
    {"barrier": {"barrier_delta": 0.1}} | _ATARI_CLIP,
    "short",
    **_SMALL_ATARI,
    motion_gain=20.0,
    gae_lambda=0.9,
    vf_coef=10.0,
)
_SHORT_PONG = each_with(
    {"barrier": {"barrier_delta": 0.2}} | _ATARI_CLIP, "pong", **_SMALL_ATARI, motion_gain=30.0
)
_ATARI_RUNS = [
    ("ALE/Pong-v5", 600_000, _SHORT_ATARI | _SHORT_PONG),
    ("ALE/Breakout-v5", 2_000_000, _SHORT_ATARI),
]
SMALL_ROLLOUTS = each_with(_BOTH, "small", **_PLAIN_B)
_LARGE_ROLLOUTS = _PLAIN_B | {"num_steps": 512, "num_minibatches": 32, "learning_rate": 0.0003}
# Each turns one of ppo_continuous.py's additions off.
_ADDITIONS_OFF: dict[str, dict[str, Any]] = {
    "no-max-kl": {"max_kl": 0.0},
    "no-norm-critic": {"norm_critic": False},
    "critic-lr-1": {"critic_lr_scale": 1.0},
    "std-lr-1": {"std_lr_scale": 1.0},
    "no-bound": {"bound_coef": 0.0},
    "noise-1": {"init_noise": 1.0},
}
# All of them off, with the rollout and the horizon that were tuned for that.
_PLAIN = {name: x for off in _ADDITIONS_OFF.values() for name, x in off.items()}
_PLAIN |= {"num_steps": 128, "num_minibatches": 8, "gamma": 0.993, "gae_lambda": 0.92}
A2C = _PLAIN | {"update_epochs": 1, "num_minibatches": 1, "num_steps": 8, "norm_adv": False}
PENDULUM = {"total_timesteps": 200_000, "gamma": 0.95, "learning_rate": 0.001}
MOUNTAIN_CAR = {"total_timesteps": 300_000, "gae_lambda": 0.98, "ent_coef": 0.01}
DOOR_KEY = {"total_timesteps": 100_000, "update_epochs": 4, "norm_obs": False, "ent_coef": 0.01}
# dice_ppo.py with the paper's fusion rule and none of PPO's additions, at settings tuned for that.
_PLAIN_TEAM: dict[str, Any] = {"diversity_weight": 1.0, "norm_critic": False, "bound_coef": 0.0}
_PLAIN_TEAM |= {"critic_lr_scale": 1.0, "init_noise": 1.0, "num_steps": 100, "num_minibatches": 8}
_PLAIN_TEAM |= {"gamma": 0.993, "gae_lambda": 0.95}
_DIVERSE = {"diverse": {"diversity_weight": 1.5}}  # As in examples/deceptive.py.
DICE_GRID = {"total_timesteps": 100_000, "num_steps": 25, "norm_obs": False}
DICE_HOPPER = {"ent_coef": 0.005}
DICE_DOOR_KEY = DICE_GRID | {"ent_coef": 0.01}
SAC_PENDULUM = {"total_timesteps": 30_000}
WHOLE_BATCH = {"diversity_batch_size": 256}  # As in the paper.
SAC_TEAMS: dict[str, dict[str, Any]] = {"share-batch": {}, "share-buffer": {"share": "buffer"}}
SAC_MODES = SAC_TEAMS | {"plain": {"num_agents": 1, "num_envs": 1, "diversity": False}}
# Plain SAC with as many updates as each agent of a team gets.
EQUAL_UPDATES = SAC_MODES | {"plain": SAC_MODES["plain"] | {"updates_per_step": 0.2}}
_SAC_AGAINST_PLAIN: dict[str, dict[str, Any]] = {
    "share-batch": {},
    "share-batch-weight": WHOLE_BATCH | {"diversity_weight": 0.2},
    "plain": EQUAL_UPDATES["plain"],
}
_SHORT_SAC = each_with(EQUAL_UPDATES, "short", **SAC_PENDULUM)
ABLATIONS: dict[str, dict[str, Any]] = {
    "full": {},
    "no-ce": {"collaborate": False},
    "no-diversity": {"diversity": False},
    "no-tsc": {"two_side_clip": False},
    "no-du": {"delayed_update": False},
    "norm-adv": {"norm_adv": True},
    "dvn": {"diversity_value_network": True},
    "centred": {"center_diversity": True},
}
ENVS_21 = {"num_envs": 21, "num_steps": 95}  # For teams that cannot split 20 environments.
TEAM_SIZES: dict[str, dict[str, Any]] = {
    "team-1": {"num_agents": 1},
    "team-3": {"num_agents": 3} | ENVS_21,
    "full": {},
    "team-7": {"num_agents": 7} | ENVS_21,
    "team-10": {"num_agents": 10},
}
PPO_DETAILS: dict[str, dict[str, Any]] = {
    "clip": _PLAIN,
    "clip-vloss": _PLAIN | {"clip_vloss": True},
    "kl-penalty": _PLAIN | {"objective": "kl-penalty"},
}

PAPER = {"gamma": 0.99, "anneal_lr": False}
# What DiCE's authors had from RLlib's defaults. Sizes and step sizes are still ours.
_AUTHORS = {"gamma": 0.99, "gae_lambda": 1, "kl_target": 0.01, "init_log_std": 0}
_AUTHORS |= {"norm_obs": False, "norm_reward": False}
# RLlib's PPO, their baseline, has both the clip and an adaptive KL penalty, as a team of one does.
_LONE_PPO = {"num_agents": 1, "diversity": False, "two_side_clip": False, "norm_adv": True}
_AS_THE_AUTHORS = each_with({"team": {}, "ppo": _LONE_PPO}, "authors", **_PLAIN_TEAM | _AUTHORS)
PPO_B_PAPER = each_with(
    _BOTH,
    "paper",
    **_PLAIN_B | PAPER | {"gae_lambda": 0.95},
    total_timesteps=10_000_000,
    num_steps=2048,
    num_minibatches=512,
    learning_rate=0.0003,
    recompute_adv=False,
    init_log_std=0,
)
SAC_PAPER = WHOLE_BATCH | {
    "norm_obs": False,
    "norm_reward": False,
    "total_timesteps": 1_000_000,
    "learning_starts": 10_000,
    "learning_rate": 0.0003,
    "tau": 0.005,
    "init_alpha": 1,
    "target_entropy": -1,
    "hidden_size": 256,
}


def dice_paper(tasks: str, steps: int, num_steps: int, num_minibatches: int) -> list[Job]:
    network = {"hidden_size": 256, "activation": "relu", "init_log_std": 0}
    batch = {"num_envs": 10, "num_steps": num_steps, "num_minibatches": num_minibatches}
    updates = {"update_epochs": 10, "learning_rate": 0.0001}
    settings = _PLAIN_TEAM | PAPER | network | batch | updates | {"total_timesteps": steps}
    return cross("dice_ppo", {"paper": settings}, mujoco(tasks))


_PPO_IN_STEP = {"stagger": False}
_DICE_IN_STEP = {"stagger": False, "std_lr_scale": 1.0}
_AS_WRITTEN: dict[str, list[Job]] = {
    # The scores of today's defaults.
    "defaults": [
        *cross("ppo_continuous", DEFAULT, DICE_TASKS),
        *cross("ppo_b_mujoco", DEFAULT, DICE_TASKS),
        *cross("dice_ppo", DEFAULT, DICE_TASKS),
    ],
    "in-step": [
        *cross("ppo_continuous", {"in-step": _PPO_IN_STEP}, DICE_TASKS),
        *cross("dice_ppo", {"in-step": _DICE_IN_STEP}, DICE_TASKS[:1], seeds=5),
        *cross("dice_ppo", {"in-step": _DICE_IN_STEP}, mujoco("Hopper Ant")),
    ],
    # The scores that each script is held to.
    "ppo": [
        *cross("ppo_discrete", DEFAULT, ["CartPole-v1", "Acrobot-v1"]),
        *cross("ppo_discrete", {"mountain-car": MOUNTAIN_CAR}, ["MountainCar-v0"]),
        *cross("ppo_discrete", {"door-key": DOOR_KEY}, ["MiniGrid-DoorKey-5x5-v0"]),
        *cross("ppo_continuous", {"pendulum": PENDULUM}, ["Pendulum-v1"]),
        *cross("ppo_continuous", DEFAULT, DICE_TASKS, seeds=5),
    ],
    "ppo-b": cross("ppo_b_mujoco", DEFAULT, DICE_TASKS[:4]),
    "pong": cross("ppo_b_atari", DEFAULT, ["ALE/Pong-v5"], seeds=1),
    "dice": [
        *cross("dice_ppo", DEFAULT, DICE_TASKS),
        *cross("dice_ppo", {"400k": {"total_timesteps": 400_000}}, ["CartPole-v1"]),
        *cross("dice_ppo", {"grid": DICE_GRID}, DICE_GRIDS[:2]),
        *cross("dice_ppo", {"door-key": DICE_DOOR_KEY}, DICE_GRIDS[1:2]),
    ],
    "dice-sac": [
        *cross("dice_sac", _SAC_AGAINST_PLAIN, RUNNERS[:1]),
        *cross("dice_sac", _raw(EQUAL_UPDATES), RUNNERS[:1], 1),
        *cross("dice_sac", _raw(each_with(SAC_TEAMS, "whole", **WHOLE_BATCH)), RUNNERS[:1], 1),
        *cross("dice_sac", _raw(_SHORT_SAC), ["Pendulum-v1"], 1),
    ],
    # The papers' claims, at budgets that one machine can afford.
    "barrier-against-clip": cross("ppo_b_mujoco", BARRIER_AND_CLIP, DICE_TASKS[:4]),
    "barrier-on-atari": [
        Job("ppo_b_atari", name, own | {"env_id": game, "seed": 1, "total_timesteps": steps})
        for game, steps, variants in _ATARI_RUNS
        for name, own in variants.items()
    ],
    "large-rollouts": cross(
        "ppo_b_mujoco", each_with(_BOTH, "large", **_LARGE_ROLLOUTS), PPO_B_TASKS
    ),
    "small-rollouts": cross("ppo_b_mujoco", SMALL_ROLLOUTS, RUNNERS),
    "other-barriers": cross(
        "ppo_b_mujoco", each_with(_BOTH | OTHER_BARRIERS, "large", **_LARGE_ROLLOUTS), RUNNERS
    ),
    "barrier-at-10m": cross("ppo_b_mujoco", PPO_B_PAPER, RUNNERS[:1], seeds=1),
    "dice-against-ppo": [
        *cross("dice_ppo", DEFAULT, DICE_TASKS),
        *cross("ppo_continuous", DEFAULT, DICE_TASKS, seeds=5),
    ],
    "dice-against-plain": [
        *cross("dice_ppo", DEFAULT | {"plain": _PLAIN_TEAM}, DICE_TASKS),
        *cross("dice_ppo", _plain_teams({"hopper": DICE_HOPPER}), ["Hopper-v5"]),
    ],
    "dice-weights": cross("dice_ppo", DEFAULT | _DIVERSE, DICE_TASKS[:4]),
    "dice-authors-settings": cross("dice_ppo", _AS_THE_AUTHORS, mujoco("HalfCheetah Walker2d")),
    "ppo-against-plain": [
        *cross("ppo_continuous", DEFAULT, DICE_TASKS, seeds=5),
        *cross("ppo_continuous", {"plain": _PLAIN}, DICE_TASKS),
    ],
    "ppo-untuned": cross("ppo_continuous", _briefly(DEFAULT | {"plain": _PLAIN}), _UNTUNED),
    "ppo-ablations": cross("ppo_continuous", _briefly(DEFAULT | _ADDITIONS_OFF), ["Hopper-v5"]),
    "a2c": cross("ppo_continuous", {"a2c": A2C}, RUNNERS[:2]),
    "dice-on-grids": [
        *cross("dice_ppo", {"door-key": DICE_DOOR_KEY}, DICE_GRIDS, seeds=1),
        *cross("ppo_discrete", {"door-key": DOOR_KEY}, DICE_GRIDS, seeds=1),
    ],
    "dice-ablations": cross("dice_ppo", shortened(_plain_teams(ABLATIONS)), RUNNERS[:1]),
    "dice-team-sizes": cross("dice_ppo", shortened(_plain_teams(TEAM_SIZES)), RUNNERS[:1]),
    "ppo-details": cross("ppo_continuous", shortened(PPO_DETAILS), RUNNERS[:2]),
    # The papers' own studies, for a cluster.
    "full-ppo-b-atari": cross("ppo_b_atari", BARRIER_AND_CLIP, atari_games()),
    "full-ppo-b-mujoco": cross("ppo_b_mujoco", PPO_B_PAPER, PPO_B_TASKS),
    "full-dice": [
        *dice_paper("HalfCheetah Ant", 5_000_000, num_steps=205, num_minibatches=32),
        *dice_paper("Humanoid", 20_000_000, num_steps=205, num_minibatches=32),
        *dice_paper("Hopper Walker2d", 50_000_000, num_steps=1000, num_minibatches=100),
    ],
    "full-dice-sac": cross("dice_sac", each_with(SAC_MODES, "paper", **SAC_PAPER), DICE_TASKS),
}

# When a default changes, its old value goes here, as in "dice_ppo": {"learning_rate": 0.0007}. So
# does the value of a new setting that gives the old behaviour. The studies then keep them as flags,
# and with them their stored runs and their verdicts...
_CLIPPED = {"reward_clip": 10.0, "stagger": False}
_EARLIER_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo_discrete": _CLIPPED
    | {"gamma": 0.99, "norm_critic": False, "critic_lr_scale": 1.0}
    | {"gae_lambda": 0.95, "total_timesteps": 200_000},
    "ppo_continuous": _CLIPPED | {"learning_rate": 4e-4, "noise_memory": 0.0},
    "ppo_b_mujoco": _CLIPPED | {"learning_rate": 4e-4},
    "dice_ppo": _CLIPPED | {"init_noise": 1.3, "learning_rate": 7e-4, "std_lr_scale": 1.0},
    "dice_sac": {"norm_reward": False},
}
# ...all but these, which follow the scripts, and have to be run again.
_FOLLOW_THE_DEFAULTS = "defaults", "in-step"


def _keep_earlier_defaults(studies: dict[str, list[Job]]) -> dict[str, list[Job]]:
    following = {(x.script, x.variant) for name in _FOLLOW_THE_DEFAULTS for x in studies[name]}

    def keep(job: Job) -> Job:
        settings = _EARLIER_DEFAULTS.get(job.script, {}) | job.settings
        taken = settings != job.settings and (job.script, job.variant) in following
        return Job(job.script, job.variant + (_EARLIER if taken else ""), settings)

    return {
        name: jobs if name in _FOLLOW_THE_DEFAULTS else list(map(keep, jobs))
        for name, jobs in studies.items()
    }


STUDIES: dict[str, list[Job]] = _keep_earlier_defaults(_AS_WRITTEN)
