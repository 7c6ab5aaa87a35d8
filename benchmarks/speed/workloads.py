"""What is timed: each thing that a user calls, on a small input, a large one, and a tenfold one."""

from typing import Any, NamedTuple

Settings = dict[str, Any]


class Contender(NamedTuple):
    label: str
    module: str  # One of our scripts, or a peer.
    changes: Settings = {}  # noqa: RUF012


class Workload(NamedTuple):
    work: str
    input: str
    probe: str  # The function that times it, in ours.py and in peers.py.
    settings: Settings
    ours: list[Contender]
    rivals: list[Contender]  # Each of ours is set against each of these.
    cores: int = 1


SB3, SBX = Contender("SB3", "stable_baselines3"), Contender("SBX", "sbx")
RSL_RL, RECURRENT = Contender("rsl_rl", "rsl_rl"), Contender("sb3-contrib", "sb3_contrib")
PEERS = {peer.label: peer.module for peer in (SB3, SBX, RSL_RL, RECURRENT)}
WORKLOADS: dict[str, Workload] = {}


def _add(
    name: str,
    work: str,
    probe: str,
    ours: list[Contender],
    rivals: list[Contender],
    cores: int = 1,
    **inputs: tuple[str, Settings],
) -> None:
    """A workload for each size, whose input is given as its description and its settings."""
    for size, (words, settings) in inputs.items():
        WORKLOADS[f"{name}-{size}"] = Workload(work, words, probe, settings, ours, rivals, cores)


def _script(name: str, **changes: Any) -> list[Contender]:
    return [Contender(f"`{name}`", name, changes)]


def _ppo(
    env_id: str, envs: int, steps: int, epochs: int, minibatches: int, rollouts: int
) -> Settings:
    return {
        "env_id": env_id,
        "num_envs": envs,
        "num_steps": steps,
        "update_epochs": epochs,
        "num_minibatches": minibatches,
        "total_timesteps": rollouts * envs * steps,
    }


def _mlp(env_id: str, *sizes: int, hidden_size: int = 64) -> Settings:
    """The sizes are those of `_ppo`."""
    return _ppo(env_id, *sizes) | {"hidden_size": hidden_size, "norm_obs": True}


def _sac(env_id: str, batch_size: int, steps: int) -> Settings:
    sizes = {"hidden_size": 256, "batch_size": batch_size, "num_envs": 1, "learning_starts": 300}
    return sizes | {"env_id": env_id, "total_timesteps": 300 + steps}


def _saved(env_id: str, hidden_size: int = 64) -> Settings:
    """The run of one rollout that is made beforehand, for a call to open."""
    return _mlp(env_id, 16, 64, 10, 4, 1, hidden_size=hidden_size) | {"compile": False}


# ---- Everyday calls ------------------------------------------------------------------------------

# The order matters: each round starts with an empty compiler cache.
_add(
    "launch",
    "`ppo_continuous`, from launch to exit",
    "launch",
    [Contender("the first time", "ppo_continuous"), Contender("later", "ppo_continuous")],
    [Contender("`--no-compile`", "ppo_continuous", {"compile": False})],
    small=("Pendulum, 20,000 steps", {"env_id": "Pendulum-v1", "total_timesteps": 20_000}),
    large=("HalfCheetah, a million steps", {"env_id": "HalfCheetah-v5", "total_timesteps": 10**6}),
    tenfold=("Pendulum, 200,000 steps", {"env_id": "Pendulum-v1", "total_timesteps": 200_000}),
)
for _call in "act", "load", "resume":
    _add(
        _call,
        f"`{_call}`",
        _call,
        _script("ppo_discrete"),
        [SB3],
        small=("CartPole", _saved("CartPole-v1")),
    )
    _add(
        _call,
        f"`{_call}`",
        _call,
        _script("ppo_continuous"),
        [SB3],
        large=("Humanoid", _saved("Humanoid-v5")),
        tenfold=("Humanoid, 640 units", _saved("Humanoid-v5", hidden_size=640)),
    )
# These tasks' episodes have a fixed length, so both sides play as many steps.
_add(
    "evaluate",
    "`evaluate`",
    "evaluate",
    _script("ppo_continuous"),
    [SB3],
    small=("Pendulum, 32 episodes", _saved("Pendulum-v1") | {"episodes": 32}),
    large=("HalfCheetah, 32 episodes", _saved("HalfCheetah-v5") | {"episodes": 32}),
    tenfold=("HalfCheetah, 320 episodes", _saved("HalfCheetah-v5") | {"episodes": 320}),
)

# ---- Training ------------------------------------------------------------------------------------

# The peers estimate advantages once a rollout, and have none of the other additions.
_PLAIN: Settings = {"compile": True, "norm_critic": False}
_PLAIN_PPO = _script("ppo_continuous", **_PLAIN, max_kl=0.0, bound_coef=0.0, noise_memory=0.0)
_PLAIN_GENERAL: Settings = {"compile": False, "recompute_adv": False, "max_kl": 0.0}
_CONTINUOUS: dict[str, Any] = {
    "small": ("Pendulum", _mlp("Pendulum-v1", 16, 128, 10, 32, 10)),
    "large": ("HalfCheetah", _mlp("HalfCheetah-v5", 16, 128, 10, 32, 10)),
    "tenfold": ("HalfCheetah, 160 copies", _mlp("HalfCheetah-v5", 160, 128, 10, 320, 3)),
}
_POINTS = "benchmarks.tasks.batched:Points-v0"
_CATCH = "benchmarks.tasks.general:Catch-v0"
_BLIND = "benchmarks.tasks.general:BlindCartPole-v0"

_add(
    "discrete",
    "Training",
    "train",
    _script("ppo_discrete", **_PLAIN, recompute_adv=False),
    [SB3, SBX],
    small=("CartPole", _mlp("CartPole-v1", 4, 128, 4, 4, 40)),
    large=("LunarLander, 256 units", _mlp("LunarLander-v3", 16, 128, 4, 4, 10, hidden_size=256)),
    tenfold=("CartPole, 40 copies", _mlp("CartPole-v1", 40, 128, 4, 40, 10)),
)
_add("continuous", "Training", "train", _PLAIN_PPO, [SB3, SBX], **_CONTINUOUS)
_add(
    "barrier",
    "Training",
    "train",
    _script("ppo_b_mujoco", **_PLAIN, recompute_adv=False, bound_coef=0.0),
    [SB3],
    **_CONTINUOUS,
)
_add(
    "batched",
    "Training",
    "train",
    _PLAIN_PPO,
    [RSL_RL],
    small=("128 batched copies", _mlp(_POINTS, 128, 24, 5, 4, 64)),
    large=("1024 batched copies", _mlp(_POINTS, 1024, 24, 5, 4, 16)),
    tenfold=("10,240 batched copies", _mlp(_POINTS, 10_240, 24, 5, 4, 4)),
)
_add(
    "images",
    "Training",
    "train",
    _script("ppo_general", **_PLAIN_GENERAL),
    [SB3],
    small=("Images", _mlp(_CATCH, 16, 64, 10, 4, 4)),
    large=("Images, rollouts of 256 steps", _mlp(_CATCH, 16, 256, 10, 4, 3)),
    tenfold=("Images, 160 copies", _mlp(_CATCH, 160, 64, 10, 40, 2)),
)
_add(
    "memory",
    "Training",
    "train",
    _script("ppo_general", **_PLAIN_GENERAL, memory=True),
    [RECURRENT],
    small=("Memory", _mlp(_BLIND, 16, 64, 10, 4, 5)),
    large=("Memory, rollouts of 256 steps", _mlp(_BLIND, 16, 256, 10, 4, 3)),
    tenfold=("Memory, 160 copies", _mlp(_BLIND, 160, 64, 10, 40, 2)),
)
_add(
    "atari",
    "Training in float32",
    "train",
    _script("ppo_b_atari", compile=True, precision="float32", motion_gain=0, shrink_to=0),
    [SB3],
    small=("Pong", _ppo("PongNoFrameskip-v4", 16, 32, 3, 2, 3)),
    large=("Seaquest, rollouts of 128 steps", _ppo("SeaquestNoFrameskip-v4", 16, 128, 3, 8, 2)),
    tenfold=("Pong, 160 copies", _ppo("PongNoFrameskip-v4", 160, 32, 3, 20, 2)),
)
_add(
    "dice",
    "Training a team of five",
    "train",
    _script("dice_ppo", compile=True, bound_coef=0.0, norm_critic=False),
    _PLAIN_PPO,
    small=("Pendulum", _mlp("Pendulum-v1", 20, 100, 10, 8, 10)),
    large=("HalfCheetah", _mlp("HalfCheetah-v5", 20, 100, 10, 8, 10)),
    tenfold=("HalfCheetah, 200 copies", _mlp("HalfCheetah-v5", 200, 100, 10, 80, 3)),
)
# A team of five makes as many updates in all as a lone agent does.
_FLOAT32: Settings = {"compile": True, "precision": "float32"}
_add(
    "sac",
    "Training in float32",
    "train",
    [
        Contender(
            "`dice_sac` as SAC", "dice_sac", _FLOAT32 | {"num_agents": 1, "diversity": False}
        ),
        Contender("`dice_sac`", "dice_sac", _FLOAT32 | {"num_agents": 5, "num_envs": 5}),
    ],
    [SB3],
    small=("Pendulum", _sac("Pendulum-v1", 256, 600)),
    large=("Humanoid", _sac("Humanoid-v5", 256, 600)),
    tenfold=("Humanoid, batches of 2560", _sac("Humanoid-v5", 2560, 400)),
)

# ---- ppolab's commands, each from launch to exit -------------------------------------------------

_SMALL: Settings = {"env_id": "Pendulum-v1", "total_timesteps": 20_000, "compile": False}
_LARGE = _SMALL | {"env_id": "Humanoid-v5"}
_add(
    "report",
    "`ppolab report`",
    "report",
    _script("ppo_continuous"),
    [],
    small=("10 runs", _SMALL | {"runs": 10}),
    large=("100 runs", _SMALL | {"runs": 100}),
    tenfold=("1000 runs", _SMALL | {"runs": 1000}),
)
for _name, _outputs in ("show", []), ("export", ["agent.onnx"]):
    _add(
        _name,
        f"`ppolab {_name}`",
        "command",
        _script("ppo_continuous", words=[_name, "run", *_outputs]),
        [],
        small=("Pendulum, 20,000 steps", _SMALL),
        large=("Humanoid, 20,000 steps", _LARGE),
        tenfold=("Pendulum, 200,000 steps", _SMALL | {"total_timesteps": 200_000}),
    )
_add(
    "workers",
    "`ppolab train` on two cores",
    "launch",
    [Contender("`--workers 2`", "ppo_continuous", {"workers": 2})],
    _script("ppo_continuous"),
    cores=2,
    small=("Pendulum, 20,000 steps", _SMALL),
    large=("Humanoid, 20,000 steps", _LARGE),
    tenfold=("Humanoid, 200,000 steps", _LARGE | {"total_timesteps": 200_000}),
)

# Those that run if none is named.
USUAL = (
    "launch-small",
    "evaluate-large",
    "act-small",
    "act-large",
    "discrete-small",
    "continuous-large",
    "images-small",
    "atari-small",
    "batched-large",
)
