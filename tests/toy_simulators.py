"""A batched Counter, in each of the forms that simulators take."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from toy_envs import SPACES


class Counters(gym.vector.VectorEnv):
    """Copies that observe the steps since their reset, pay 1 a step, and are cut after the third.

    `restart` is "next", or else says how the last observation comes: "objects", "dense" or "none".
    A restarting step pays 100. Copy i's first episode begins at count i * `stagger`.
    """

    def __init__(
        self, num_envs=2, actions="box", restart="next", give=np.float32, reuse=False, stagger=0
    ):
        self.num_envs, self.restart, self.reuse, self.stagger = num_envs, restart, reuse, stagger
        self.give = torch.tensor if give == "tensor" else give
        mode = AutoresetMode.NEXT_STEP if restart == "next" else AutoresetMode.SAME_STEP
        self.metadata = {"autoreset_mode": mode}
        self.single_observation_space = gym.spaces.Box(0, np.inf, (1,))
        self.single_action_space = SPACES[actions]
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.count = np.zeros((num_envs, 1), np.float32)

    def observe(self):
        return self.count if self.reuse else self.give(self.count.copy())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # This takes only an int.
        self.count[:, 0] = self.stagger * np.arange(self.num_envs)
        return self.observe(), {}

    def step(self, actions):
        assert torch.is_tensor(actions) == (self.give is torch.tensor)
        assert self.action_space.contains(np.asarray(actions))
        restarting = self.count[:, 0] == 3
        self.count += 1
        self.count[restarting] = 0
        ended = self.count[:, 0] == 3
        info = {"cost": self.give(2 * self.count[:, 0]), "log": {"a": 1}, "pose": self.count}
        if self.restart == "dense":
            info["final_obs"] = self.give(np.where(ended[:, None], self.count, np.nan))
        if self.restart == "objects":
            info["final_obs"] = np.full(self.num_envs, None)
            for i in ended.nonzero()[0]:
                info["final_obs"][i] = self.count[i].copy()
        if self.restart != "next":
            self.count[ended] = 0
        flags = np.zeros_like(ended), ended
        flags = map(torch.tensor, flags) if self.give is torch.tensor else flags
        return self.observe(), self.give(np.where(restarting, 100.0, 1.0)), *flags, info


gym.register("Counters-v0", vector_entry_point=Counters)
