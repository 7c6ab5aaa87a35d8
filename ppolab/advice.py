"""What a run's curves say, and what to try next. docs/curves.md explains each rule.

The rules stand in the order of their causes: one fault often brings the signs of later ones.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ppolab.record import Record
from ppolab.summaries import RETURN
from ppolab.text import number

_LENGTH, _KL, _ENTROPY = "charts/episodic_length", "losses/kl", "losses/entropy"
_END = 0.8, 1


class Finding(NamedTuple):
    sign: str  # Its row in docs/curves.md.
    text: str
    changes: dict[str, Any]  # The settings to try next, if any can help.
    sure: bool = True  # If not, it is no warning: the curves cannot tell.


_Findings = Iterator[Finding]


def _longer(run: Record) -> dict[str, Any]:
    return {"total_timesteps": 4 * int(max(run.settings.get("total_timesteps", 0), run.steps))}


def _usual(run: Record, name: str, fallback: float) -> float:
    return run.defaults().get(name) or fallback


def _start(run: Record) -> tuple[float, float]:
    """The first tenth of the run, or as much of it as ten episodes took."""
    steps = run.curves[RETURN][:10, 0] if RETURN in run.curves else [0]
    return 0, max(0.1, (steps[-1] + 1) / run.steps)


def _few_episodes(run: Record) -> bool:
    return _start(run)[1] > 0.5 or len(run.values(RETURN, *_END)) < 10


def _learned(run: Record) -> bool:
    return run.gain(_start(run), _END) > 0 or run.gain((0, 0.05), _END) > 0


def _flat(run: Record) -> bool:
    return not (_learned(run) or _few_episodes(run))


def _kl_tag(run: Record) -> str:
    return _KL if _KL in run.curves else "losses/approx_kl"


def _nothing_to_learn_from(run: Record) -> _Findings:
    returns, each = run.values(RETURN), run.steps // run.settings.get("num_envs", 1)
    if not len(returns) and (each <= 3000 or "atari" in run.script):
        text = f"No episode has ended, but each environment has taken only {each} steps."
        yield Finding("No episode ended", text, _longer(run))
    elif not len(returns):
        text = f"No episode has ended in {each:,} steps. If the task has no time limit, add one."
        options = run.settings.get("env_kwargs", {}) | {"max_episode_steps": 1000}
        yield Finding("No episode ended", text, {"env_kwargs": options})
    elif len(returns) >= 10 and np.ptp(returns) == 0:
        text = (
            f"All {len(returns)} episodes earned {number(returns[0])}. Unless that is the best, "
            "the agent has never met the reward. Search for longer, or pay for getting nearer."
        )
        yield Finding("No reward ever seen", text, _longer(run))


def _too_little_noise(run: Record) -> _Findings:
    log_std, noise = run.settings.get("init_log_std"), run.settings.get("init_noise", 1)
    if (noise := noise if log_std is None else math.exp(log_std)) < 0.1:
        text = f"The action noise began at {number(noise)}, too little to find better actions."
        usual = {"init_log_std": None, "init_noise": _usual(run, "init_noise", 1)}
        yield Finding("Too little noise", text, usual)


def _step_size(run: Record) -> _Findings:
    # In the first half, as an annealed step size makes every run's KL small in the end.
    kl, rate = run.typical(_kl_tag(run), 0, 0.5), run.settings.get("learning_rate", math.nan)
    usual = _usual(run, "learning_rate", rate)
    # One huge update can leave a policy so certain that no later one moves it.
    if rate > 5 * usual:
        kl = max(kl, run.first(_kl_tag(run)))
    if kl > 0.08:
        text = f"Updates go too far: they move the policy by a KL of {kl:.2g}, and 0.01 is usual."
        yield Finding("Updates go too far", text, {"learning_rate": min(usual, rate / 3)})
    elif kl < 1e-3 and (rate < usual / 3 or (run.first(_kl_tag(run)) < 1e-4 and _flat(run))):
        text = f"Updates do next to nothing: each has a KL of {kl:.2g}, and 0.01 is usual."
        yield Finding("Updates do nothing", text, {"learning_rate": max(usual, rate * 3)})


def _short_horizon(run: Record) -> _Findings:
    gamma, length = run.settings.get("gamma", 1), run.typical(_LENGTH, 0.5, 1)
    horizon = 1 / (1 - gamma) if gamma < 1 else math.inf
    text = f"The agent looks about {horizon:.0f} steps ahead, and episodes last {length:.0f}."
    if horizon < 15 and horizon < length / 5:
        text += " It cannot see what an action costs later."
        yield Finding("Too short a horizon", text, {"gamma": _usual(run, "gamma", 0.99)})
    elif horizon < length / 3:
        text += " If an action pays only later than that, it should look further."
        further: dict[str, float] = {"gamma": max(0.9999, round(1 - 0.1 / length, 7))}
        if run.script in ("ppo_discrete", "ppo_continuous"):  # The manual's recipe.
            further |= {"gae_lambda": 0.99, "num_envs": 8, "num_steps": 256, "num_minibatches": 8}
        yield Finding("Too short a horizon", text, further, sure=False)


def _noise(run: Record) -> _Findings:
    first, last = run.first(_ENTROPY), run.typical(_ENTROPY, *_END)
    bonus = run.settings.get("ent_coef", 0)
    if last > first - 0.1 and "ent_coef" in run.settings:
        text = f"The policy is as random as at first: entropy {number(first)}, then {number(last)}."
        if bonus > 0.02:
            text += " The entropy bonus keeps it so."
            yield Finding("Noise has not fallen", text, {"ent_coef": _usual(run, "ent_coef", 0.0)})
        elif _flat(run):
            text += " No action has looked better than another yet."
            yield Finding("Noise has not fallen", text, _longer(run), sure=False)
    elif 0 <= run.typical(_ENTROPY, 0.1, 0.3) < first / 20 and not run.gain((0.2, 0.4), _END):
        text = "The policy settled early, and the return has stood still since. It may be the best."
        more = {"ent_coef": max(0.01, 3 * bonus)} if "ent_coef" in run.settings else {}
        yield Finding("Exploration ended early", text, more, sure=False)


def _blind_critic(run: Record) -> _Findings:
    if (explained := run.typical("losses/explained_variance", 0.1, 0.6)) < 0.1:
        text = f"The critic cannot predict the return: its explained variance is {explained:z.2f}."
        if off := [x for x in ("norm_reward", "norm_obs") if run.settings.get(x) is False]:
            text += " The numbers that it gets are not scaled."
            yield Finding("The critic cannot predict", text, dict.fromkeys(off, True))
        elif _flat(run):
            text += " Check that the observation holds the whole state."
            yield Finding("The critic cannot predict", text, {}, sure=False)


def _variants(run: Record) -> _Findings:
    slower = {"learning_rate": run.settings.get("learning_rate", math.nan) / 3}
    if (share := run.typical("losses/outside_barrier", 0, 0.5)) > 0.01:
        yield Finding("Steps jump the wall", f"{share:.1%} of samples pass the barrier.", slower)
    if abs((ratio := run.typical("losses/ratio", 0.5, 1)) - 1) > 0.5:
        text = f"The agents are too far apart to share samples: their ratio is {number(ratio)}."
        yield Finding("The agents are too far apart", text, slower)


def _trend(run: Record) -> _Findings:
    fifths = [(i / 5, (i + 1) / 5) for i in range(5)]
    rise, fall = run.gain(_start(run), _END), min(run.gain(x, _END) for x in fifths)
    peak = max(run.gain(_start(run), x) for x in fifths)
    if fall < -0.3 * peak < 0 or rise < 0:
        text = (
            f"The return has fallen by {number(-fall)}. Tests on the way can keep the best agent."
        )
        slower = {"learning_rate": run.settings.get("learning_rate", math.nan) / 3}
        yield Finding("The return fell", text, slower)
    elif run.finished and (late := run.gain((0.5, 0.75), (0.75, 1))) > 0.2 * rise > 0:
        text = f"The return is still rising: by {number(late)} in the last quarter of the run."
        yield Finding("The return is still rising", text, _longer(run))
    elif _few_episodes(run) and not _learned(run):
        text = "Too few episodes have ended to say whether the return is rising."
        yield Finding("Too few episodes", text, _longer(run), sure=False)
    elif _flat(run):
        text = "The return has not clearly risen. It may need more steps, or be as high as it gets."
        yield Finding("The return is flat", text, _longer(run), sure=False)


_RULES = (
    _nothing_to_learn_from,
    _too_little_noise,
    _step_size,
    _short_horizon,
    _noise,
    _blind_critic,
    _variants,
    _trend,
)


def findings(run: Record) -> list[Finding]:
    """The warnings, with the likeliest cause first, and then what the curves cannot tell."""
    found = [finding for rule in _RULES for finding in rule(run)]
    return sorted(found, key=lambda finding: not finding.sure)
