"""Check your answers against the lessons.

python -m lessons.exercises.check
python -m lessons.exercises.check gae clipped_objective
"""

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor

from lessons.exercises.key import EXERCISES, Exercise

ANSWERS = Path(__file__).with_name("answers.py")
BLANK = "not written yet"


def read_answers(path: Path) -> dict[str, Any]:
    if not path.is_file():
        sys.exit(f"error: there is no file {path}.")
    try:
        return runpy.run_path(str(path))
    except SyntaxError as error:
        sys.exit("".join(traceback.format_exception_only(error)))


def _text(x: Any) -> str:
    if not isinstance(x, Tensor):
        return repr(x)
    return str((x.detach().double().round(decimals=4) if x.is_floating_point() else x).tolist())


def _same(a: Any, b: Tensor) -> bool:
    alike = isinstance(a, Tensor) and a.shape == b.shape
    return alike and torch.allclose(a.double(), b.double(), 1e-3, 1e-4, equal_nan=True)


def _copies(inputs: tuple[Any, ...]) -> list[Any]:
    return [x.clone() if isinstance(x, Tensor) else x for x in inputs]


def _gradient(function: Callable[..., Tensor], inputs: tuple[Any, ...], place: int) -> Tensor:
    """That of the result's sum, with respect to one input."""
    own = _copies(inputs)
    own[place].requires_grad_()
    if not (result := function(*own)).requires_grad:
        return torch.zeros_like(own[place])
    return torch.autograd.grad(result.sum(), own[place], materialize_grads=True)[0]


def _named_mistake(answer: Callable[..., Tensor], exercise: Exercise) -> str:
    """The usual mistake that gives just what the answer does, on every input."""
    for name, mistake in exercise.mistakes.items():
        if all(_same(answer(*_copies(x)), mistake(*x)) for x in exercise.inputs):
            return name
    return "this is not the lesson's result"


def _fault(answer: Callable[..., Tensor], exercise: Exercise, inputs: tuple[Any, ...]) -> list[str]:
    own, wanted = _copies(inputs), exercise.solution(*inputs)
    if not isinstance(got := answer(*own), Tensor):
        return [f"this gives {type(got).__name__}, and must give a tensor"]
    if not _same(got, wanted):
        shapes = f"shape {tuple(got.shape)} for {tuple(wanted.shape)}: " * (
            got.shape != wanted.shape
        )
        both = [f"yours: {_text(got)}", f"right: {_text(wanted)}"]
        return [shapes + _named_mistake(answer, exercise), *both]
    if not all(_same(a, b) for a, b in zip(own, inputs, strict=True) if isinstance(b, Tensor)):
        return ["this changes its input, which the lesson still needs. Work on a .clone()"]
    for place, name in enumerate([*inspect.signature(answer).parameters][: exercise.trained]):
        got, wanted = (_gradient(x, inputs, place) for x in (answer, exercise.solution))
        if not _same(got, wanted):
            cause = "torch.where passes on its unused branch's NaN"
            cause = cause if got.isnan().any() else "look for a detach, or a new tensor"
            both = [f"yours: {_text(got)}", f"right: {_text(wanted)}"]
            return [f"the value is right, but its gradient by {name} is not: {cause}", *both]
    return []


def judge(name: str, answer: Callable[..., Tensor] | None) -> str | None:
    """What is wrong with an answer, on the first input that shows it. None if it is right."""
    if answer is None:
        return BLANK
    for inputs in EXERCISES[name].inputs:
        try:
            fault = _fault(answer, EXERCISES[name], inputs)
        except NotImplementedError:
            return BLANK
        except Exception as error:
            file = getattr(getattr(answer, "__code__", None), "co_filename", None)
            lines = [
                x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == file
            ]
            fault = [f"{type(error).__name__}{f' in line {lines[-1]}' if lines else ''}: {error}"]
        if fault:
            names = inspect.signature(answer).parameters
            given = [f"{x} = {_text(value)}" for x, value in zip(names, inputs, strict=False)]
            return "\n    ".join([fault[0], *given, *fault[1:]])
    return None


def main(names: tuple[str, ...] = (), /, answers: Path = ANSWERS) -> None:
    """Check your answers against the lessons.

    Args:
        names: The functions to check. Default: all.
        answers: The file that holds them.
    """
    if unknown := [name for name in names if name not in EXERCISES]:
        sys.exit(f"error: there is no exercise {unknown[0]}. Choose from: {' '.join(EXERCISES)}")
    written = read_answers(answers)
    faults = {name: judge(name, written.get(name)) for name in names or EXERCISES}
    for name, fault in faults.items():
        print(f"{name}: {fault or 'right'}")
    print(f"{[*faults.values()].count(None)} of {len(faults)} are right.")
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    tyro.cli(main)
