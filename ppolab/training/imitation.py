"""Start a run from a rule or from recorded episodes, and hand it over to the script's `learn`.

1. The actor is fitted to the rule. Then it plays, and the rule says what it should have done in the
   states that its own mistakes led to (DAgger: Ross et al., https://arxiv.org/abs/1011.0686).
2. A few updates are rehearsed, and their changes to the actor are taken back. They fit the critic,
   and find a step size that the actor can bear, as it explores with little noise.
"""

import json
import math
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ppolab.judging.rule import Rule, import_rule
from ppolab.runs.results import IMITATION, imitated
from ppolab.text import home, one_line
from ppolab.training import cloning
from ppolab.training.demonstrations import Examples, Lesson, open_dataset, recorded, stacked

ROUNDS = 5  # The rule plays the first, and the agent the others.
SHARE, MOST_STEPS = 0.1, 50_000  # Of the run's steps, for all the rounds together.
REHEARSALS = 6
KL = 0.007  # How far an update should move the policy.


class Teacher:
    """A rule, as `module:function`, or else a Minari dataset."""

    def __init__(self, name: str) -> None:
        self.name = name
        is_rule = ":" in name and not home(Path(name)).is_dir()
        self.function = import_rule(name) if is_rule else None
        self.dataset = None if is_rule else open_dataset(name)


def teacher_for(name: str | None, script: Any, args: Any, checkpoint: Any) -> Teacher | None:
    """What the run is to imitate. A run that is resumed has done with that."""
    if name is None:
        return None
    if checkpoint is not script.NEW_RUN:
        has_imitated = imitated(home(Path(args.run_dir)))
        script.require(has_imitated, "--imitate only starts a new run. Leave it out to resume.")
        return None
    is_able = hasattr(script, "make_envs") and not hasattr(script, "Team")
    able = "ppo_discrete.py, ppo_continuous.py, ppo_b_mujoco.py or ppo_general.py"
    script.require(is_able, f"{script.SCRIPT}.py cannot imitate. Use {able}.")
    script.check_settings(args)
    remedy = f"Raise --total-timesteps to {4 * args.batch_size} or more."
    script.require(args.num_iterations >= 4, f"--imitate needs four rollouts. {remedy}")
    return Teacher(name)


def learn_after_imitating(teacher: Teacher, script: Any, run: Any, envs: Any) -> Iterator[Any]:
    """What the script's `learn` yields. The first progress is that of the finished imitation."""
    agent, args, training = run.agent, run.args, run.training
    script.prepare(agent, envs, args, training)  # So that a task is refused as it usually is.
    print(one_line(f"Imitating {teacher.name}."), flush=True)
    if teacher.function:
        rollouts = math.ceil(min(SHARE * args.total_timesteps, MOST_STEPS) / args.batch_size)
        training.steps = rollouts * args.batch_size
        weights = _learn_from_rule(teacher.function, script, run)
    else:
        weights = _learn_from_dataset(teacher.dataset, script, agent)

    # Statistics that moved would change the actions, for no gain. So those of now weigh more.
    for part in agent.modules():
        if isinstance(part, script.Normaliser):
            part.count.mul_(1000)

    learning = script.learn(agent, envs, args, training)
    rehearsals = min(REHEARSALS, args.num_iterations // 4)
    progress = _rehearse(agent, training.optimizer, weights, islice(learning, rehearsals))

    recorded_steps = int(teacher.dataset.total_steps) if teacher.dataset else 0
    note = {"imitate": teacher.name, "steps": progress.steps, "recorded_steps": recorded_steps}
    script.write_atomically(run.folder / IMITATION, json.dumps(note).encode())
    besides = f", and {recorded_steps:,} recorded ones" if recorded_steps else ""
    run.bar.write(f"Imitation used {progress.steps:,} of the run's steps{besides}.")
    run.steps = progress.steps - args.batch_size  # The curves begin with the last rehearsal.
    run.bar.update(run.steps - run.bar.n)
    yield progress
    yield from learning


def _learn_from_rule(function: Any, script: Any, run: Any) -> list[Tensor]:
    agent, args, steps = run.agent, run.args, run.training.steps
    rounds = []
    with closing(script.make_env(args)) as env:
        lesson = Lesson(script, agent, env, Rule(function, agent, env), args.seed)
        stream = lesson.examples()
        for share in torch.arange(steps).tensor_split(min(ROUNDS, steps)):
            rounds.append(stacked(islice(stream, len(share))))
            cloning.observe(agent, rounds[-1])
            weights = cloning.fit(agent, Examples(*map(torch.cat, zip(*rounds, strict=True))))
            cloning.set_noise(agent, rounds[0])
            lesson.agent_plays = True
            run.bar.update(len(share))
    return weights


def _learn_from_dataset(dataset: Any, script: Any, agent: Any) -> list[Tensor]:
    script.require(dataset.total_steps, "the dataset holds no steps.")
    examples = stacked(recorded(script, agent, dataset))
    cloning.observe(agent, examples)
    for _ in range(ROUNDS):
        weights = cloning.fit(agent, examples)
    cloning.set_noise(agent, examples)
    return weights


def _rehearse(agent: Any, optimizer: Any, weights: list[Tensor], updates: Iterator[Any]) -> Any:
    """Let some updates teach the critic alone. Returns the progress of the last."""
    # make_optimizer gives the actor no lr_scale, so this one lasts when the run is resumed.
    groups = [x for x in optimizer.param_groups if set(x["params"]) & set(weights)]
    usual = [group.get("lr_scale", 1) for group in groups]
    noise = [agent.log_std] if hasattr(agent, "log_std") else []
    kept = {tensor: tensor.detach().clone() for tensor in [*weights, *noise, *agent.buffers()]}
    share = 1.0
    for progress in updates:
        for tensor, value in kept.items():
            tensor.detach().copy_(value)
        # The KL grows with the square of the step, until the clip or a limit holds it back.
        kl = max(progress.losses["approx_kl"], 1e-9)
        share = min(share * math.sqrt(KL / kl), 1)
        for group, lr_scale in zip(groups, usual, strict=True):
            group["lr_scale"] = share * lr_scale
    return progress
