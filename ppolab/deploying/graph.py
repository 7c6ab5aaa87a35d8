"""`agent.act` for a batch, and all in torch, so that it can be traced into one graph.

The networks are the script's own. What the script does in NumPy, before and after them, is here.

A graph cannot raise an error, so a row that `act` would refuse gets a mark in place of an action.

Shapes: B observations, D features, C choices, each among up to M options, L options in all.
"""

import functools
import math
import operator
import sys
from collections.abc import Iterator
from contextlib import closing
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from ppolab.runs.scripts import FORMAT

Keys = tuple[Any, ...]  # What leads to a part of a nested space.
_ARRAYS = spaces.Box, spaces.MultiBinary, spaces.Discrete, spaces.MultiDiscrete


class Port(NamedTuple):
    """An input or an output of the file."""

    name: str
    keys: Keys
    space: Any


def _leaves(space: Any, *keys: Any) -> Iterator[tuple[Keys, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, *keys, key)
    else:
        yield keys, space


def part_at(nested: Any, keys: Keys) -> Any:
    return functools.reduce(operator.getitem, keys, nested)


def first_mask(agent: Any, script: Any) -> Any:
    """The mask with which the agent's environment begins an episode, if there is one."""
    with closing(script.make_env(agent.args)) as env:
        obs, info = env.reset(seed=0)
        return agent.masks.find(obs, info, script.mask_method(env))


def _boolean_masks(agent: Any, script: Any, parts: list[Keys]) -> list[Keys]:
    """The parts of an observation's mask that come as booleans, which their space need not say."""
    with closing(script.make_env(agent.args)) as env:
        obs, _ = env.reset(seed=0)
    return [keys for keys in parts if torch.as_tensor(part_at(obs, keys)).dtype == torch.bool]


def _actions(agent: Any) -> dict[Keys, Any]:
    """Each part of the action, with the script's own account of its bounds."""
    if not hasattr(agent, "to_env"):  # Atari's choices need no turning.
        return {(): SimpleNamespace(space=spaces.Discrete(agent.actor.out_features))}
    if not hasattr(agent.to_env, "columns"):
        return {(): agent.to_env}
    parts = agent.to_env.choices | agent.to_env.amounts
    return {keys: parts[keys] for keys, _ in _leaves(agent.to_env.space)}


class Deployed(nn.Module):
    """From the tensors of `inputs`, in their order, to those of `outputs`."""

    def __init__(self, agent: Any, script: Any) -> None:
        super().__init__()
        self.agent, self.script, self._taken = agent, script.SCRIPT, set[str]()
        self.is_older = script.FORMAT < FORMAT  # Its networks are called in other ways.
        self.grid = hasattr(script, "is_minigrid") and script.is_minigrid(agent.space)
        self.player = getattr(agent.args, "agent", None)
        if self.player is None and hasattr(agent, "best"):
            self.player = int(agent.best)
        self.actions = _actions(agent)
        self.choices = {k: x for k, x in self.actions.items() if not hasattr(x, "radius")}
        self.parts = list(_leaves(agent.space))
        self.parts = [(("image",), agent.space["image"])] if self.grid else self.parts
        hidden = getattr(agent.args, "critic_only", ())
        start = [] if isinstance(agent.space, spaces.Dict) else ["obs"]
        self.seen = [
            self._port([*start, *keys], keys, part)
            for keys, part in self.parts
            if not (keys and keys[0] in hidden)
        ]
        for name, _, part in self.seen:
            if not isinstance(part, _ARRAYS):
                sys.exit(f"error: {name} is in {part}, and a file takes only arrays of numbers.")

        masks = getattr(agent, "masks", None) if self.choices else None
        looks_in_obs = masks and masks.find({"action_mask": True}, {})
        in_obs = [x.keys for x in self.seen if looks_in_obs and x.keys[:1] == ("action_mask",)]
        # For a switch, true does not mean what 1 does.
        if in_obs and any(isinstance(x.space, spaces.MultiBinary) for x in self.choices.values()):
            boolean = _boolean_masks(agent, script, in_obs)
            self.seen = [
                x._replace(space=_flags(x.space.shape)) if x.keys in boolean else x
                for x in self.seen
            ]
        self.mask_parts = [x for x in self.seen if x.keys in in_obs]
        self.mask = self.memory = None
        if getattr(masks, "needed", False) and not self.mask_parts:
            flags = _flags((sum(map(_count, self.choices.values())),))
            self.mask = self._port(["action_mask"], (), flags)
        self.outputs = [self._port(["action", *k], k, x.space) for k, x in self.actions.items()]
        if getattr(agent.args, "memory", False):
            # One more unit says whether the episode has begun, so that zeros begin one.
            units = spaces.Box(-1, 1, (agent.actor_memory.size + 1,))
            self.memory = self._port(["memory"], (), units)
            self.outputs.append(self._port(["next_memory"], (), units))
        self.inputs = [*self.seen, *filter(None, [self.mask, self.memory])]

    def _port(self, words: list[Any], keys: Keys, space: Any) -> Port:
        name = ".".join(map(str, words))
        while not name or name in self._taken:
            name += "_"
        self._taken.add(name)
        return Port(name, keys, space)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = {port.name: x for port, x in zip(self.inputs, tensors, strict=True)}
        agent, size = self.agent, tensors[0].shape[0]
        if self.script == "ppo_b_atari":  # Every uint8 is a valid pixel.
            frames = tensors[0].permute(0, 2, 3, 1) if self.is_older else agent.see(tensors[0])
            return (agent(frames)[0].mode,)
        flat, illegal = self._flat(given, size), self._illegal(given, size)
        valid = self._valid(given, flat)  # (B,)
        if self.script != "ppo_general":
            action = self._act(agent.normaliser(flat), illegal)
            return (_to_env(action, self.actions[()], valid),)
        memory = given[self.memory.name] if self.memory else None
        action, state = self._act_general(flat, illegal, memory)
        columns = agent.to_env.columns
        parts = [_to_env(action[:, columns[k]], x, valid) for k, x in self.actions.items()]
        if memory is not None:  # As in `act`, a refused observation leaves the memory as it was.
            state = nn.functional.pad(state, (0, 1), value=1)
            parts.append(state.where(valid[:, None], memory))
        return tuple(parts)

    def _act(self, features: Tensor, illegal: Tensor) -> Tensor:
        """The likeliest actions at normalised features (B, D)."""
        agent = self.agent
        if self.script == "ppo_discrete":
            return agent.policy(features, illegal).mode
        if self.player is None:
            return agent.policy(features).mean
        features = features.expand(agent.size, -1, -1)
        if self.script == "dice_sac":
            policy = agent.policy(features)
            return (policy.centre() if self.is_older else policy.mean)[self.player]
        illegal = illegal[:, 0] if agent.discrete else illegal
        policy = agent.policy(features if self.is_older else agent.output(features), illegal)
        return (policy.mode if agent.discrete else policy.mean)[self.player]

    def _act_general(
        self, flat: Tensor, illegal: Tensor, memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The likeliest actions of ppo_general.py's agent, and its next state."""
        agent, is_pixel = self.agent, self.agent.layout.is_pixel
        obs, pixels = (flat[:, torch.tensor(x.nonzero()[0])] for x in (~is_pixel, is_pixel))
        features = agent.see(agent.normaliser(obs), pixels.float())
        first, state = (None, None) if memory is None else (memory[:, -1] == 0, memory[:, :-1])
        if not self.is_older:  # (B, C, M) -> (B, L)
            options = np.flatnonzero(~self._absent())
            illegal = illegal.flatten(1)[:, torch.tensor(options)]
        policy, state = agent.policy(features, first, illegal, state)
        # A runtime cannot join or search tensors that are empty.
        columns = [policy.choice.mode.float()] if self.choices else []
        if len(self.choices) < len(self.actions):
            columns.append(policy.amount.mean)
        return torch.cat(columns, -1), state

    def _valid(self, given: dict[str, Tensor], flat: Tensor) -> Tensor:
        """Which rows `act` would take. Each test is one that a NaN fails."""
        size = flat.shape[0]
        valid = flat.square().sum(-1) < math.inf
        if self.memory:
            valid = valid & (given[self.memory.name].square().sum(-1) < math.inf)
        for port in self.seen:
            x = given[port.name].reshape(size, -1)
            if self.grid:  # The fourth state is FullyObsWrapper's, for the agent's direction.
                counts = [11, 6, 3 if self.is_older else 4] * (x.shape[1] // 3)
                valid = valid & _all_below(x.long(), counts)
            elif isinstance(port.space, spaces.Discrete | spaces.MultiDiscrete):
                index = x.long() - _start(port.space).flatten()
                valid = valid & _all_below(index, _counts(port.space))
        for port in self.mask_parts:
            valid = valid & (given[port.name].reshape(size, -1).float() >= 0).all(-1)
        return valid

    def _flat(self, given: dict[str, Tensor], size: int) -> Tensor:
        """The scripts' `flatten`. In float32, a reading of 1e8 +- 1 would lose its digits."""
        by_keys, columns = {x.keys: given[x.name] for x in self.seen}, []
        for keys, space in self.parts:
            if keys not in by_keys:  # It is the critic's own.
                columns.append(torch.zeros(size, spaces.flatdim(space), dtype=torch.float64))
            elif self.grid:
                cells = by_keys[keys].reshape(size, -1, 3)
                columns += [_one_hot(cells[..., i], n) for i, n in enumerate((11, 6, 3))]
            elif isinstance(space, spaces.Box | spaces.MultiBinary):
                columns.append(by_keys[keys].reshape(size, -1).double())
            else:
                index = by_keys[keys].reshape(size, -1).long() - _start(space).flatten()
                columns += [_one_hot(index[:, [i]], n) for i, n in enumerate(_counts(space))]
        return torch.cat(columns, -1)

    def _absent(self) -> np.ndarray:
        """The places (C, M) that only pad a choice with fewer than M options."""
        counts = np.array([n for x in self.choices.values() for n in _counts(x.space)], int)
        return np.arange(counts.max(initial=1)) >= counts[:, None]

    def _illegal(self, given: dict[str, Tensor], size: int) -> Tensor:
        """The scripts' `Masks.read`: the illegal options (B, C, M)."""
        absent = torch.tensor(self._absent())
        if not (self.mask or self.mask_parts):
            return torch.zeros(size, *absent.shape, dtype=torch.bool)
        flags = given[self.mask.name] if self.mask else self._flags_in_obs(given, size)
        place = (~absent).flatten().long().cumsum(0).view_as(absent) - 1  # In the flags.
        legal = flags[:, place] & ~absent
        # Some action has to be sent, so a dimension with no legal choice may take any.
        return ~legal & legal.any(-1, keepdim=True)

    def _flags_in_obs(self, given: dict[str, Tensor], size: int) -> Tensor:
        """A flag for each choice, from an observation's action_mask, nested or not."""
        flags = torch.cat([given[x.name].reshape(size, -1).float() for x in self.mask_parts], -1)
        found = []
        for keys, part in self.choices.items():
            own = [given[x.name] for x in self.mask_parts if x.keys[1 : 1 + len(keys)] == keys]
            if not own and len(self.mask_parts[0].keys) == 1:  # They are all in one array.
                return flags != 0
            x = torch.cat([x.reshape(size, -1).float() for x in own], -1)
            if isinstance(part.space, spaces.MultiBinary) and x.shape[-1] < _count(part):
                # True means that it may be on. Among numbers, 1 forces it on and 2 leaves it free.
                is_boolean = all(y.dtype == torch.bool for y in own) and not self.is_older
                may_be_off = torch.ones_like(x) if is_boolean else (x != 1).float()
                x = torch.stack([may_be_off, x], -1).reshape(size, -1)
            found.append(x != 0)
        return torch.cat(found, -1)


def _flags(shape: tuple[int, ...]) -> spaces.Box:
    dtype: Any = np.bool_
    return spaces.Box(0, 1, shape, dtype)


def _all_below(index: Tensor, counts: list[int]) -> Tensor:
    """Whether each row of indices has only those from 0 to one less than their counts."""
    return ((index >= 0) & (index < torch.tensor(counts))).all(-1)


def _counts(space: Any) -> list[int]:
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()


def _count(part: Any) -> int:
    return sum(_counts(part.space))


def _start(space: Any) -> Tensor:
    return torch.tensor(np.asarray(getattr(space, "start", 0), np.int64))


def _one_hot(index: Tensor, choices: int) -> Tensor:
    return (index[..., None].long() == torch.arange(choices)).flatten(1).double()


def _output_type(space: Any) -> np.dtype:
    """The space's own type, unless that leaves no number above the space for the mark."""
    if space.dtype.kind == "f":
        return space.dtype
    if isinstance(space, spaces.Box):
        highest = space.high.max()
    else:
        start = np.ravel(getattr(space, "start", 0)).astype(np.int64)
        highest = (start + _counts(space) - 1).max()
    has_room = space.dtype.kind != "b" and highest < np.iinfo(space.dtype).max
    return space.dtype if has_room and space.dtype != np.uint64 else np.dtype(np.int64)


def _to_env(action: Tensor, part: Any, valid: Tensor) -> Tensor:
    """The scripts' BoxActions and DiscreteActions, with a mark in each row that is not valid."""
    space, dtype = part.space, _output_type(part.space)
    action = action.reshape(action.shape[0], *space.shape)
    if isinstance(space, spaces.Box):
        action = torch.tensor(part.centre) + torch.tensor(part.radius) * action.double()
        action = action if space.dtype.kind == "f" else action.round()
        action = action.maximum(torch.tensor(space.low).double())
        action = action.minimum(torch.tensor(space.high).double())
    else:
        action = _start(space) + action.long()
    if dtype.kind == "f":
        mark = torch.tensor(math.nan, dtype=torch.float64)
    else:
        action = action.long()
        mark = torch.tensor(np.iinfo(dtype).max)
    valid = valid.reshape(-1, *[1] * len(space.shape))
    return action.where(valid, mark).to(getattr(torch, dtype.name))
