"""Small environments whose right results can be worked out by hand."""

import os
import random
import signal
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
)

LARGEST = np.finfo(np.float32).max
SPACES = {
    "box": Box(-1, 1, (1,)),
    "narrow": Box(-0.1, 0.1, (1,)),
    "lopsided": Box(np.float32([2, -10]), np.float32([6, 0])),
    "float64": Box(0.1, 0.3, (2,), np.float64),
    "float16": Box(-1, 1, (2,), np.float16),
    "matrix": Box(-1, 1, (2, 3)),
    "scalar": Box(-1, 1, ()),
    "integer": Box(-2, 5, (2,), np.int32),
    "pinned": Box(np.float32([1, -1]), np.float32([1, 1])),
    "image": Box(0, 255, (4, 4, 3), np.uint8),
    "flags": Box(0, 1, (3,), np.bool_),
    "unbounded": Box(-np.inf, np.inf, (2,)),
    "positive": Box(0, np.inf, (2,)),
    "largest": Box(-LARGEST, LARGEST, (2,)),
    "discrete": Discrete(2),
    "single": Discrete(1),
    "offset": Discrete(3, start=5),
    "negative": Discrete(3, start=-1),
    "small-int": Discrete(3, dtype=np.uint8),
    "multi": MultiDiscrete([3, 4]),
    "multi-matrix": MultiDiscrete([[2, 3], [2, 3]]),
    "multi-offset": MultiDiscrete([3, 2], start=[-1, 4], dtype=np.int8),
    "binary": MultiBinary((2, 2)),
    "dict": Dict(position=Box(-1, 1, (2,), np.float64), mode=Discrete(3)),
    "nested": Tuple((Dict(a=Discrete(2), b=Box(0, 1, (2, 2))), MultiBinary(3))),
    "camera": Dict(view=Box(0, 255, (6, 6, 3), np.uint8), speed=Box(-1, 1, (1,))),
    "mixed": Dict(gear=Discrete(3, start=1), pedals=Tuple((Box(0, 5, (2,)), MultiBinary(2)))),
    "one-of": OneOf((Box(0, 1, (2,)), Box(0, 1, (3,)))),
    "text": Text(4),
    "sequence": Sequence(Discrete(2)),
    "graph": Graph(Box(0, 1, (2,)), None),
}
received = []  # Every action that any of these environments has been given.


class Counter(gym.Env):
    """Observes the steps since its reset, pays 1 a step, and ends after the third."""

    def __init__(self, actions="box", ending="truncated", reuse=False, pay_by_copy=False):
        self.observation_space, self.action_space = Box(0, np.inf, (1,)), SPACES[actions]
        self.ending, self.reuse, self.array = ending, reuse, np.zeros(1, np.float32)
        self.pay_by_copy, self.pay = pay_by_copy, None

    def observe(self):
        self.array[0] = self.steps
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.pay is None:  # The first copy to be reset pays 1, and the second 2.
            received.append("reset")
            self.pay = received.count("reset") if self.pay_by_copy else 1
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        terminated = self.steps == 3 and self.ending in ("terminated", "both")
        truncated = self.steps == 3 and self.ending in ("truncated", "both")
        return self.observe(), self.pay, terminated, truncated, {}


class Probe(gym.Env):
    """Any pair of spaces. It rejects an action outside its own, and pays at random."""

    def __init__(self, observations="box", actions="box", mask=None, awkward=False, **anything):
        self.observation_space, self.action_space = SPACES[observations], SPACES[actions]
        self.info, self.awkward = {} if mask is None else {"action_mask": mask}, awkward

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), dict(self.info)

    def step(self, action):
        action = action if isinstance(action, dict | tuple) else np.array(action)
        assert self.action_space.contains(action), action
        assert np.isfinite(gym.spaces.flatten(self.action_space, action)).all()
        received.append(action)
        self.steps += 1
        reward, ended, info = self.np_random.random(), self.steps == 5, dict(self.info)
        if self.awkward:  # An info whose values change type breaks gymnasium's gathering of them.
            return (
                self.observe(),
                np.array([reward]),
                np.bool_(ended),
                0,
                {"x": [1, "a"][reward > 0.5]},
            )
        return self.observe(), reward, ended, False, info


class Shifted(Probe):
    """Observations near `centre`, with a spread of 10."""

    def __init__(self, centre=1000, **kwargs):
        super().__init__(**kwargs)
        self.centre, self.observation_space = centre, Box(-np.inf, np.inf, (1,), np.float64)

    def observe(self):
        return self.np_random.normal(self.centre, 10, 1)


class Careless(Probe):
    """Draws from the global generators, and not from its own."""

    def observe(self):
        return np.float32([np.random.random() - random.random()])


class Faulty(Counter):
    """A Counter that goes wrong on the `at`-th step of its life, or is just slow."""

    def __init__(self, fault=None, at=5, pause=0, **kwargs):
        super().__init__(**kwargs)
        if fault == "constructor":
            raise TypeError("a bug in the constructor")
        self.fault, self.at, self.pause, self.age = fault, at, pause, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        time.sleep(self.pause)
        self.age += 1
        if self.age == self.at and self.fault:
            kind, where = self.fault.split()
            if kind == "raise":
                raise OSError("a bug in the environment")
            if where == "reward":
                reward = float(kind)
            else:
                obs[0] = float(kind)
        return obs, reward, *rest


class Target(gym.Env):
    """One step: it shows -1 or 1, and pays 1 for an action on that side. Chance earns 0.5."""

    def __init__(self, actions="box"):
        self.observation_space, self.action_space = SPACES["box"], SPACES[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        return np.float32([self.side]), {}

    def step(self, action):
        right = (np.ravel(action)[0] > 0) == (self.side > 0)
        return np.float32([0]), float(right), True, False, {}


def in_a_dict(**parts):
    return Dict(cue=Box(-1, 1, (2,)), **parts)


def nested(c):
    return {"cue": np.float32([c, 0])}


# Ways to show a cue c: the space, an observation that is good in it, and one that may not be.
SHOWN = {
    "plain": (Box(-1, 1, (2,)), lambda c: np.float32([c, 0]), lambda c: [c, 0]),
    "fractions": (Box(0, 255, (2,), np.uint8), None, lambda c: np.array([0.5 + c / 2, 0])),
    "overflow": (Box(0, 255, (2,), np.uint8), None, lambda c: np.array([256 * (c > 0), 0])),
    "half-bits": (MultiBinary(2), None, lambda c: np.array([0.5 * (c > 0), 0])),
    "far": (Box(-np.inf, np.inf, (2,)), None, lambda c: np.float32([1000 + c, 1000])),
    "huge": (Box(-np.inf, np.inf, (2,), np.float64), None, lambda c: np.array([1e9 + c, 0])),
    "tensor": (Box(-1, 1, (2,)), None, lambda c: torch.tensor([[c, 0]], requires_grad=True)),
    "whole-floats": (Discrete(2), None, lambda c: float(c > 0)),
    "signs": (Discrete(2), lambda c: 0, lambda c: -1),
    "too-high": (Discrete(2, start=3), lambda c: 3, lambda c: 5),
    "between": (Discrete(2), lambda c: 0, lambda c: 0.5),
    "spills": (MultiDiscrete([2, 2]), lambda c: [0, 0], lambda c: [2, 0]),
    "three": (Box(-1, 1, (2,)), lambda c: [c, 0], lambda c: [c, 0, 0]),
    "one": (Box(-1, 1, (2,)), lambda c: [c, 0], lambda c: c),
    "turned": (Box(-1, 1, (2, 3)), lambda c: np.zeros((2, 3)), lambda c: np.zeros((3, 2))),
    "words": (Box(-1, 1, (2,)), lambda c: [c, 0], lambda c: ["1", "0"]),
    "complex": (Box(-1, 1, (2,)), lambda c: [c, 0], lambda c: [1j, 0]),
    "nothing": (Box(-1, 1, (2,)), lambda c: [c, 0], lambda c: None),
    "key-missing": (in_a_dict(), nested, lambda c: {"clue": [c, 0]}),
    "key-extra": (in_a_dict(), nested, lambda c: nested(c) | {"secret": 1}),
    "short-tuple": (Tuple([Discrete(2)] * 2), lambda c: (0, 0), lambda c: (0,)),
    "deep": (Tuple([in_a_dict()]), lambda c: (nested(c),), lambda c: ({"cue": [c]},)),
}
PAID = {
    "float": float,
    "tensor": lambda x: torch.tensor([x], dtype=torch.bfloat16, requires_grad=True),
    "vector": lambda x: np.array([x, 0]),
    "text": str,
    "none": lambda x: None,
}


class Cue(gym.Env):
    """Ten steps that each pay 1 for an action with the sign of the cue. Chance earns 5.

    It is sound, except from its `at`-th step on, and then by `shown`, `paid` and `old`.
    """

    def __init__(self, actions="box", shown="plain", paid="float", old=None, at=0):
        self.observation_space, self.good, self.odd = SHOWN[shown]
        self.action_space, self.paid, self.old, self.at = SPACES[actions], PAID[paid], old, at
        if old == "seedless":

            def reset():
                return [0, 0]

            self.reset = reset

    def observe(self):
        self.cue = self.np_random.choice([-0.9, 0.9])
        return (self.odd if self.steps >= self.at else self.good)(self.cue)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe() if self.old == "reset" else (self.observe(), {})

    def step(self, action):
        self.steps += 1
        reward = float((np.ravel(action)[0] > 0) == (self.cue > 0))
        if self.steps < self.at:
            return self.observe(), reward, False, False, {}
        flags = [self.steps == 10] if self.old == "step" else [self.steps == 10, False]
        return self.observe(), self.paid(reward), *flags, {}


class Gated(gym.Env):
    """Two of six actions are legal, and pay 1. The others cost 100. An episode has ten steps."""

    def __init__(self, by="info", actions=None):
        self.by, self.action_space = by, Discrete(6)
        self.observation_space = in_a_dict(**{"action_mask": MultiBinary(6)} if by == "obs" else {})
        if by == "method":
            self.action_masks = lambda: self.mask.astype(bool)

    def observe(self):
        self.mask = self.np_random.permutation(np.int8([1, 1, 0, 0, 0, 0]))
        found = {"action_mask": self.mask}
        return nested(0) | (found if self.by == "obs" else {}), found if self.by == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        self.steps += 1
        reward = 1 if self.mask[action] else -100
        obs, info = self.observe()
        return obs, reward, self.steps == 10, False, info


class Everything(gym.Env):
    """It needs all of ppo_general.py. Two steps: a picture, and then an action that must fit it.

    The lit half of the first picture asks for gear 1 or 2, and `level` for the amount. Gear 0 is
    masked. The right gear pays 1, and the amount's error costs. Only `secret` repeats the side.
    """

    def __init__(self, actions=None, shape=(6, 8, 3), length=2):
        self.shape, self.length = tuple(shape), length
        self.observation_space = Dict(
            level=Box(0, 10, (1,)), secret=Discrete(2), view=Box(0, 255, self.shape, np.uint8)
        )
        self.action_space = Dict(amount=Box(0, 10, (1,)), gear=Discrete(3))
        self.info = {"action_mask": {"amount": None, "gear": np.int8([0, 1, 1])}}

    def observe(self):
        view = np.zeros(self.shape, np.uint8)
        np.array_split(view, 2, 1)[self.side][:] = 200 * (self.steps == 0)
        return {"level": self.level.copy(), "secret": np.int64(self.side), "view": view}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.side = 0, int(self.np_random.integers(2))
        self.level = np.float32([self.np_random.choice([2, 8])])
        return self.observe(), self.info

    def step(self, action):
        assert self.action_space.contains(action) and action["gear"] > 0, action
        self.steps += 1
        right, error = action["gear"] == 1 + self.side, abs(action["amount"] - self.level).item()
        over = self.steps == self.length
        return self.observe(), over * (right - error / 5), over, False, self.info


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class Doomed(Counter):
    """Goes wrong on its 20th step, but only outside the process `spare`."""

    def __init__(self, how, spare, **kwargs):
        super().__init__(**kwargs)
        self.how, self.age = None if os.getpid() == spare else how, 0
        if self.how == "constructor":
            raise KeyError("the true cause")

    def step(self, action):
        self.age += 1
        if self.age == 20 and self.how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.age == 20 and self.how:
            raise {
                "plain": OSError("the true cause"),
                "eof": EOFError("the true cause"),
                "two-part": TwoPartError("the true", "cause"),
                "unpicklable": ValueError("the true cause", (x for x in ())),
                "exit": SystemExit("the true cause"),
            }[self.how]
        return super().step(action)


# These three keep the checker and the time limit of gym.make, as users' environments do.
for env in Cue, Gated, Doomed:
    gym.register(f"{env.__name__}-v0", env, max_episode_steps=100)
for env in Counter, Probe, Shifted, Careless, Faulty, Target, Everything:
    gym.register(f"{env.__name__}-v0", env, disable_env_checker=True)


def register(monkeypatch, make=None, **options):
    """Give a factory an id for the length of a test. It returns the settings that name it."""
    spec = gym.envs.registration.EnvSpec("Own-v0", make, **options)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return {"env_id": spec.id, "env_kwargs": {}}
