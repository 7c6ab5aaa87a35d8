"""What the manual's tables and figures call each variant of benchmarks/studies.py."""

# No stored run depends on these words.
_LABELS = {
    "ppo_continuous": {
        "default": "PPO",
        "default-200k": "PPO",
        "kl-penalty-200k": "KL penalty",
    },
    "ppo_b_mujoco": {
        "default": "PPO-B",
        "barrier-200k": "Barrier",
        "clip-200k": "Clip",
    },
    "ppo_b_atari": {
        "barrier-short": "Barrier, tuned on Breakout",
        "clip-short": "Clip, tuned on Breakout",
        "barrier-pong": "Barrier, tuned on Pong",
        "clip-pong": "Clip, tuned on Pong",
    },
    "dice_ppo": {
        "default": "DiCE",
        "default-200k": "DiCE",
        "no-sharing-200k": "No sharing",
        "no-diversity-200k": "No diversity",
        "no-two-side-clip-200k": "No two-side clip",
        "no-delayed-update-200k": "No delayed update",
        "norm-adv-200k": "Standardised advantages",
        "value-network-200k": "A diversity value network",
        "kept-apart-200k": "No KL penalty, centred",
        "team-1-200k": "A lone agent",
        "team-10-200k": "A team of 10",
        "weight-1.0-200k": "Weight 1",
        "weight-0.7-200k": "Weight 0.7",
    },
    # These runs belong to no study, as they are of older code and too costly to repeat.
    "dice_sac": {
        "plain": "SAC",
        "share-batch-weight": "DiCE-SAC, weight 0.2",
        "share-batch": "DiCE-SAC, diversity from 8 samples",
        "plain-raw": "Unnormalised: SAC",
        "share-batch-whole-raw": "Unnormalised: weight 1",
        "share-buffer-whole-raw": "Unnormalised: weight 1, shared buffer",
        "share-batch-raw": "Unnormalised: 8 samples",
        "share-buffer-raw": "Unnormalised: 8 samples, shared buffer",
        "plain-short-raw": "Unnormalised: SAC",
        "share-batch-short-raw": "Unnormalised: 8 samples",
        "share-buffer-short-raw": "Unnormalised: 8 samples, shared buffer",
    },
}


def _label(script: str, variant: str) -> str:
    """A variant that has no label goes by its script and its name."""
    return _LABELS.get(script, {}).get(variant, f"{script} {variant}")
