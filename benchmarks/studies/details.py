"""What each of PPO's implementation details is worth: change one, and train on an everyday task.

The usual details are all tried on Queue, whose seeds differ little. Each of our own is tried on a
task where it mattered on the tuning seeds. The runs with no change are the everyday study's.
Three are also set against the defaults at a million steps.
"""

from typing import NamedTuple

from benchmarks.studies import everyday, players, scripts
from benchmarks.studies.study import Job, Settings, Study, cross
from benchmarks.studies.tables import verdict
from ppolab.runs.settings import flags
from ppolab.text import markdown, number


class Detail(NamedTuple):
    function: str  # Where it is in ppo_continuous.py.
    change: Settings
    task: str = "Queue"
    seeds: int = 3


DETAILS = {
    "The clip": Detail("clipped_objective", {"clip_coef": 1000, "max_kl": 0}),
    "GAE": Detail("gae", {"gae_lambda": 1}),
    "Minibatches": Detail("learn", {"num_minibatches": 1}),
    "A falling step size": Detail("learn", {"anneal_lr": False}),
    "Standardised observations": Detail("Normaliser", {"norm_obs": False}),
    "Scaled rewards": Detail("RewardScaler", {"norm_reward": False}),
    "Standardised advantages": Detail("estimate", {"norm_adv": False}),
    "Gradient clipping": Detail("gradient_step", {"max_grad_norm": 1e30}),
    "Value clipping (off)": Detail("clipped_squared_error", {"clip_vloss": True}),
    "An entropy bonus (off)": Detail("compute_loss", {"ent_coef": 0.01}),
    "Stopping at a KL limit": Detail("drift", {"max_kl": 0.0}, "HalfCheetah"),
    "A stronger critic": Detail("Agent", {"norm_critic": False}, "InvertedDoublePendulum", seeds=5),
    "Larger steps for the critic": Detail("make_optimizer", {"critic_lr_scale": 1.0}, seeds=10),
    "Larger steps for the std": Detail("make_optimizer", {"std_lr_scale": 1.0}),
    "Larger steps in short runs": Detail("first_lr", {"learning_rate": 4e-4}, "Dial"),
    "A cost past the bounds": Detail("compute_loss", {"bound_coef": 0.0}, "Inventory", seeds=10),
    "A smaller first std": Detail("Agent", {"init_log_std": 0.0}, "HalfCheetah", seeds=10),
    "The same, with 7 joints": Detail("Agent", {"init_log_std": 0.0}, "Pusher", seeds=5),
    "Staggered episodes": Detail("Simulator", {"stagger": False}, "Swimmer", seeds=5),
    "Repeated early actions": Detail(
        "chance_to_repeat", {"noise_memory": 0.0}, "MountainCarContinuous", seeds=5
    ),
}
STUDY = Study(
    "details",
    [
        Job(name, task, seed, "ppo_continuous", everyday.settings_of(task) | change, players.ours)
        for name, (_, change, task, seeds) in DETAILS.items()
        for seed in range(1, seeds + 1)
    ],
)

LONG_DETAILS = {
    "The KL limit, in a long run": Detail("drift", {"max_kl": 0.0}, "Ant"),
    "The KL limit, with 17 joints": Detail("drift", {"max_kl": 0.0}, "Humanoid"),
    "The stronger critic, in a long run": Detail("Agent", {"norm_critic": False}, "Hopper", 5),
    "The smaller first std, in a long run": Detail("Agent", {"init_log_std": 0.0}, "Humanoid"),
    "The same, with 6 joints": Detail("Agent", {"init_log_std": 0.0}, "HalfCheetah", 5),
}
LONG = Study(
    "long-details",
    [
        job
        for name, (_, change, task, seeds) in LONG_DETAILS.items()
        for job in cross("ppo_continuous", {name: change}, [f"{task}-v5"], seeds)
    ],
)


def _rows(details: dict[str, Detail], study: Study, unchanged: Study) -> list[list[str]]:
    scores, usual_scores = study.scores(), unchanged.scores()
    rows = []
    for name, (function, change, task, _) in details.items():
        changed, usual = scores[task][name], usual_scores[task]["PPO"]
        judged = verdict(changed, usual)
        both = f"{number(usual.mean())} → {number(changed.mean())}" if judged else ""
        rows.append([name, f"`{function}`", f"`{' '.join(flags(change))}`", task, both, judged])
    return rows


def table() -> str:
    rows = _rows(DETAILS, STUDY, everyday.STUDY) + _rows(LONG_DETAILS, LONG, scripts.DEFAULTS)
    return markdown(["Detail", "Where", "The change", "Task", "Score", "The change is"], rows)
