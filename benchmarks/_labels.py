"""What the manual's tables and figures call each variant of benchmarks/studies.py."""

from benchmarks.studies import _EARLIER, Job

# "Plain" always means a script without PPO's additions. No stored run depends on these words.
_LABELS = {
    "ppo_discrete": {
        "default": "PPO",
        "mountain-car": "PPO, MountainCar's flags",
        "door-key": "PPO, DoorKey's flags",
    },
    "ppo_continuous": {
        "default": "PPO",
        "in-step": "PPO, copies in step",
        "pendulum": "PPO, Pendulum's flags",
        "plain": "Plain PPO",
        "a2c": "A2C",
        "default-200k": "PPO",
        "plain-200k": "Plain PPO",
        "no-max-kl-200k": "No stop on KL",
        "no-norm-critic-200k": "No normed critic",
        "critic-lr-1-200k": "No larger step for the critic",
        "std-lr-1-200k": "No larger step for the std",
        "no-bound-200k": "No cost past the bounds",
        "noise-1-200k": "No wide first noise",
        "clip-500k": "Clip",
        "clip-vloss-500k": "Clip, and value clipping",
        "kl-penalty-500k": "KL penalty",
    },
    "ppo_b_mujoco": {
        "default": "Barrier",
        "clip": "Clip",
        "barrier-small": "Barrier, plain",
        "clip-small": "Clip, plain",
        "barrier-large": "Barrier, large rollouts",
        "clip-large": "Clip, large rollouts",
        "kl-barrier-large": "KL barrier, large rollouts",
        "ratio-barrier-large": "Ratio barrier, large rollouts",
        "barrier-paper": "Barrier, the paper's setting",
        "clip-paper": "Clip, the paper's setting",
    },
    "ppo_b_atari": {
        "default": "Barrier, 10M-step schedule",
        "barrier-short": "Barrier",
        "clip-short": "Clip",
        "barrier-pong": "Barrier, tuned on Pong",
        "clip-pong": "Clip, tuned on Pong",
    },
    "dice_ppo": {
        "in-step": "DiCE, copies in step",
        "default": "DiCE",
        "400k": "DiCE, 400k steps",
        "grid": "DiCE, short rollouts",
        "door-key": "DiCE, short rollouts and an entropy bonus",
        "diverse": "DiCE, weight 1.5",
        "plain": "Plain DiCE",
        "hopper": "Plain DiCE, entropy bonus",
        "team-authors": "DiCE, the authors' settings",
        "ppo-authors": "PPO, the authors' settings",
        "full-500k": "Plain DiCE, a team of 5",
        "no-ce-500k": "No sharing",
        "no-diversity-500k": "No diversity",
        "no-tsc-500k": "No two-side clip",
        "no-du-500k": "No delayed update",
        "norm-adv-500k": "Normalised advantages",
        "dvn-500k": "A diversity value network",
        "centred-500k": "Centred diversity return",
        "team-1-500k": "A lone agent",
        "team-3-500k": "A team of 3",
        "team-7-500k": "A team of 7",
        "team-10-500k": "A team of 10",
    },
    "dice_sac": {
        "plain": "SAC",
        "share-batch": "DiCE-SAC",
        "share-batch-weight": "DiCE-SAC, the paper's rule at weight 0.2",
        "plain-raw": "Unnormalised: SAC",
        "share-batch-raw": "Unnormalised: DiCE-SAC",
        "share-buffer-raw": "Unnormalised: DiCE-SAC, shared buffer",
        "share-batch-whole-raw": "Unnormalised: the paper's rule",
        "share-buffer-whole-raw": "Unnormalised: the paper's rule, shared buffer",
        "plain-short-raw": "Unnormalised: SAC",
        "share-batch-short-raw": "Unnormalised: DiCE-SAC",
        "share-buffer-short-raw": "Unnormalised: DiCE-SAC, shared buffer",
    },
}


def _label(job: Job) -> str:
    """A variant that has no label goes by its script and its name."""
    variant = job.variant.removesuffix(_EARLIER)
    return _LABELS.get(job.script, {}).get(variant, f"{job.script} {variant}")
