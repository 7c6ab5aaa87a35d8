"""`agent.act` for a batch, and all in torch, so that it can be traced into one graph.

The networks are the script's own. What the script does in NumPy, before and after them, is here.

Shapes: B observations, D features, C choices, each among up to M, H units of memory, K agents.
"""

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

Keys = tuple[Any, ...]  # What leads to a part of a nested space.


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


class Deployed(nn.Module):
    """From the tensors of `inputs`, in their order, to those of `outputs`."""

    def __init__(self, agent: Any, script: Any) -> None:
        super().__init__()
        self.agent, self.script, self._taken = agent, script.SCRIPT, set[str]()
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
            if not isinstance(part, _FIXED):
                sys.exit(f"error: {name} is in {part}, and a file takes only arrays of numbers.")

        masks = getattr(agent, "masks", None) if self.choices else None
        looks_in_obs = masks and masks.find({"action_mask": True}, {})
        self.mask_parts = [x for x in self.seen if looks_in_obs and x.keys[:1] == ("action_mask",)]
        self.mask = self.memory = None
        if masks and agent.masked and not self.mask_parts:
            dtype: Any = np.bool_
            flags = spaces.Box(0, 1, (sum(map(_count, self.choices.values())),), dtype)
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
        if self.script == "ppo_b_atari":
            return (agent(tensors[0].permute(0, 2, 3, 1))[0].logits.argmax(-1),)
        flat, illegal = self._flat(given, size), self._illegal(given, size)
        if self.script == "ppo_general":
            return self._general(flat, illegal, given[self.memory.name] if self.memory else None)
        features = agent.normaliser(flat)  # (B, D)
        if self.script == "ppo_discrete":
            action = agent.policy(features, illegal).logits.argmax(-1)
        elif self.player is None:
            action = agent.policy(features).mean
        elif self.script == "dice_sac":
            action = agent.policy(features.expand(agent.size, -1, -1)).centre()[self.player]
        else:
            ruled_out = illegal[:, 0] if agent.discrete else illegal
            policy = agent.policy(features.expand(agent.size, -1, -1), ruled_out)
            action = (policy.logits.argmax(-1) if agent.discrete else policy.mean)[self.player]
        return (_to_env(action, self.actions[()]),)

    def _general(self, flat: Tensor, illegal: Tensor, memory: Tensor | None) -> tuple[Tensor, ...]:
        agent, is_pixel = self.agent, self.agent.layout.is_pixel
        obs, pixels = (flat[:, torch.tensor(x.nonzero()[0])] for x in (~is_pixel, is_pixel))
        features = agent.see(agent.normaliser(obs), pixels.float())
        first, state = (None, None) if memory is None else (memory[:, -1] == 0, memory[:, :-1])
        policy, state = agent.policy(features, first, illegal, state)
        columns = [policy.choice.logits.argmax(-1).float()] if self.choices else []
        action = torch.cat(columns + [policy.amount.mean] * bool(len(agent.log_std)), -1)
        parts = [_to_env(action[:, agent.to_env.columns[k]], x) for k, x in self.actions.items()]
        if memory is not None:
            parts.append(nn.functional.pad(state, (0, 1), value=1))
        return tuple(parts)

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

    def _illegal(self, given: dict[str, Tensor], size: int) -> Tensor:
        """The scripts' `Masks.read`: the illegal choices (B, C, M)."""
        counts = np.array([n for x in self.choices.values() for n in _counts(x.space)], int)
        absent = torch.tensor(np.arange(counts.max(initial=1)) >= counts[:, None])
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
                x = torch.stack([x != 1, x != 0], -1).reshape(size, -1)  # 2 leaves a bit free.
            found.append(x != 0)
        return torch.cat(found, -1)


_FIXED = spaces.Box, spaces.MultiBinary, spaces.Discrete, spaces.MultiDiscrete


class _Choices(NamedTuple):
    space: Any


def _actions(agent: Any) -> dict[Keys, Any]:
    """Each part of the action, with the script's own account of its bounds."""
    if not hasattr(agent, "to_env"):  # Atari's choices need no turning.
        return {(): _Choices(spaces.Discrete(agent.actor.out_features))}
    if not hasattr(agent.to_env, "columns"):
        return {(): agent.to_env}
    parts = agent.to_env.choices | agent.to_env.amounts
    return {keys: parts[keys] for keys, _ in _leaves(agent.to_env.space)}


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


def _to_env(action: Tensor, part: Any) -> Tensor:
    """The scripts' BoxActions and DiscreteActions."""
    space = part.space
    action = action.reshape(action.shape[0], *space.shape)
    if isinstance(space, spaces.Box):
        action = torch.tensor(part.centre) + torch.tensor(part.radius) * action.double()
        action = action if space.dtype.kind == "f" else action.round()
        action = action.maximum(torch.tensor(space.low).double())
        action = action.minimum(torch.tensor(space.high).double())
    else:
        action = _start(space) + action.long()
    return action.to(getattr(torch, space.dtype.name))
