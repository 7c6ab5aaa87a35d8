"""Train a lesson, or a script, with your own functions in it.

    python -m lessons.exercises.train 3_ppo
    python -m lessons.exercises.train ppo_discrete -- --clip-vloss

A wrong answer is used too, so that you can see what it does to learning.
"""

import hashlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro
from torch import Tensor
from torch.distributions import Independent

from lessons.exercises.check import ANSWERS, BLANK, judge, read_answers
from lessons.exercises.key import EXERCISES

_SCRIPTS = "ppo_discrete", "ppo_continuous"  # For the ratio and the value clip.


def _place(module: Any, name: str, answer: Callable[..., Tensor]) -> tuple[str, Any] | None:
    """The name in the module that an answer replaces, and what takes its place."""

    def compute_loss(agent: Any, batch: Any) -> Tensor:
        return answer(agent.policy(batch.obs).log_prob(batch.action), batch.adv)

    class OwnGaussian(Independent):
        def log_prob(self, value: Tensor) -> Tensor:
            return answer(self.mean, self.stddev.log(), value)

    if name == "policy_gradient_loss" and module.__name__ == "lessons.1_reinforce":
        return "compute_loss", compute_loss
    is_lesson = module.__name__ not in _SCRIPTS
    if name == "gaussian_log_prob" and is_lesson and hasattr(module, "Independent"):
        return "Independent", OwnGaussian
    return (name, answer) if hasattr(module, name) else None


def _record(script: Any, answers: Path, names: list[str]) -> None:
    """Make the answers part of the script's text, so that its run is a method of its own.

    The copy that the run keeps is then the code that trained it, and can resume it.
    """
    guard = b'if __name__ == "__main__":'
    lines = [
        f"# These come from the exercises, in place of the functions above: {', '.join(names)}.",
        "answers = {}",
        f"exec({answers.read_text('utf-8-sig')!r}, answers)",
        *(f"{name} = answers[{name!r}]" for name in names),
    ]
    above, _, below = script.TEXT.rpartition(guard)
    script.TEXT = above + "\n".join([*lines, "", ""]).encode() + guard + below
    script.SOURCE = hashlib.sha256(script.TEXT).hexdigest()[:12]


def main(lesson: str, flags: tuple[str, ...] = (), /, answers: Path = ANSWERS) -> None:
    """Train a lesson with your own functions in it.

    Args:
        lesson: Such as 3_ppo. Or ppo_discrete or ppo_continuous, for the ratio and the value clip.
        flags: After a bare --, its own flags.
        answers: The file that holds your functions.
    """
    lessons = sorted(path.stem for path in ANSWERS.parent.parent.glob("*.py"))
    if (stem := Path(lesson).stem) not in [*lessons, *_SCRIPTS]:
        sys.exit(f"error: there is no lesson {lesson}. Choose from: {' '.join(lessons)}")
    module: Any = importlib.import_module(stem if stem in _SCRIPTS else f"lessons.{stem}")
    written, used = read_answers(answers), {}
    for name in EXERCISES:
        fault = judge(name, written.get(name))
        if fault != BLANK and (place := _place(module, name, written[name])):
            setattr(module, *place)
            used[name] = name + (" (which fails its check)" if fault else "")
    if not used:
        sys.exit(f"error: you have not written any function that {stem} uses. Start in {answers}.")
    print(f"Training {stem} with your {', '.join(used.values())}.")
    if stem in _SCRIPTS:
        _record(module, answers, list(used))
        sys.argv = sys.orig_argv[1:] = [f"{stem}.py", *flags]
        module.main()
    elif returns := module.train(tyro.cli(module.Args, args=flags))[1]:
        print(f"Mean return of the last 100 episodes: {fmean(returns[-100:]):.1f}")


if __name__ == "__main__":
    tyro.cli(main)
