"""The papers' own tables, at the settings of --paper and by each paper's own measure."""

from benchmarks.studies.study import Settings, Study, cross
from benchmarks.studies.tables import claim_verdict, seed_count, spread
from ppolab.text import markdown, number

# Zeng and Zhang, Table 7: the mean return of the last 100 episodes, for the barrier and the clip.
TABLE_7 = {
    "HalfCheetah": (4784.27, 2252.16),
    "Hopper": (2968.56, 2187.83),
    "InvertedDoublePendulum": (8562.62, 8377.86),
    "InvertedPendulum": (999.43, 905.88),
    "Reacher": (-6.31, -4.51),
    "Swimmer": (85.28, 113.57),
    "Walker2d": (4201.24, 3794.44),
}
_OBJECTIVES = {"Clip": {"objective": "clip"}, "Barrier": {"objective": "barrier"}}
PPO_B = Study(
    "ppo-b-paper",
    cross("ppo_b_mujoco", _OBJECTIVES, [f"{task}-v5" for task in TABLE_7], paper=True),
    figure="reward_100",
)
# Why does the barrier fall short? Each control changes one thing, on the task with the widest gap.
_CONTROLS: dict[str, Settings] = {
    # `ppo2` fixes the number of minibatches, so the paper's 16 actors may have made them larger.
    "Minibatches of 1024": {"num_minibatches": 32},
    # The paper's barrier hardly grips while the density is low. This one is blind to its scale.
    "Ratio barrier": {"objective": "ratio-barrier"},
}
CONTROLS = Study(
    "ppo-b-controls",
    cross("ppo_b_mujoco", _CONTROLS, ["Walker2d-v5"], seeds=1, paper=True),
    figure="reward_100",
)

# Peng, Sun and Zhou, Table 1: the return of the best agent at any time, for DiCE and for PPO.
TABLE_1 = {"HalfCheetah": (2860.45, 1216.41), "Ant": (2517.65, 1230.82)}
# The paper's PPO is RLlib's, on which its DiCE is built: one agent that collects a whole team's
# samples, with the KL penalty, the usual clip and standardised advantages.
_RLLIB: Settings = {"num_agents": 1, "diversity": False, "two_side_clip": False, "norm_adv": True}
DICE = Study(
    "dice-paper",
    cross("dice_ppo", {"PPO": _RLLIB, "DiCE": {}}, [f"{task}-v5" for task in TABLE_1], paper=True),
    figure="best_reward_100",
)


def ppo_b_table() -> str:
    rows = []
    for task, scores in PPO_B.scores().items():
        ours = scores["Barrier"], scores["Clip"]
        paper = map(number, TABLE_7[task])
        rows.append([task, *paper, *map(spread, ours), seed_count(ours), claim_verdict(*ours)])
    header = ["Task", "The paper's barrier", "Its clip", "Our barrier", "Our clip", "Seeds"]
    return markdown([*header, "The barrier beats the clip"], rows)


def dice_table() -> str:
    rows = []
    best, last_tenth = DICE.scores(), DICE.scores("score")
    for task, published in TABLE_1.items():
        measures = [
            ("Best at any time", best[task], list(map(number, published))),
            ("Last tenth", last_tenth[task], ["", ""]),
        ]
        for measure, scores, paper in measures:
            ours = scores["DiCE"], scores["PPO"]
            cells = [*paper, *map(spread, ours), seed_count(ours), claim_verdict(*ours)]
            rows.append([task, measure, *cells])
    header = ["Task", "Measure", "The paper's DiCE", "Its PPO", "Our DiCE", "Our PPO", "Seeds"]
    return markdown([*header, "DiCE beats PPO"], rows)
