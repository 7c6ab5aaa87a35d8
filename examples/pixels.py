"""Learn from images: give PPO's agent convolutional networks, and loop over `learn`.

    python examples/pixels.py
    python examples/pixels.py --env-id my_env:MyEnv-v0 --size 64 --total-timesteps 1e6

In the default task, Catch, a random player scores about 0 and a perfect one 1.

Shapes: C channels, H rows, W columns, D = C * H * W features.
"""

import os
import sys
import time
from collections import deque
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

import ppo_continuous
import ppo_discrete


def main(
    env_id: str = "Catch-v0",
    env_kwargs: tuple[str, ...] = (),
    size: int = 32,
    total_timesteps: float = 50_000,
    seed: int = 1,
    out: Path | None = None,
) -> None:
    """Train a small CNN on an environment whose observations are images.

    Args:
        env_id: A Gymnasium id, or my_module:MyEnv-v0 for one of your own.
        env_kwargs: For the environment: key=value key=value
        size: Images are resized to this many pixels a side. More show more, and take longer.
        total_timesteps: Environment steps.
        seed: The same seed and settings give the same run.
        out: A new file for the agent's weights. Default: one under runs/.
    """
    out = out or Path(f"runs/pixels_{time.strftime('%Y%m%d-%H%M%S')}_{os.getpid()}.pt")
    if out.exists():
        sys.exit(f"error: {out} already exists. Pick another --out.")
    if size < 8:
        sys.exit(f"error: --size must be 8 or more, not {size}.")
    task = ppo_discrete.Args(env_id=env_id, env_kwargs=ppo_discrete.parse_env_kwargs(env_kwargs))

    def make() -> gym.Env:
        return Picture(ppo_discrete.make_env(task), size)

    with closing(make()) as env:
        print(env)
        continuous = isinstance(env.action_space, gym.spaces.Box)
        script: Any = ppo_continuous if continuous else ppo_discrete
        args = script.Args(
            seed=seed,
            total_timesteps=total_timesteps,
            num_steps=32,
            update_epochs=3,  # Here the networks are what takes time, so make few passes.
            recompute_adv=False,
            ent_coef=0.01,
            norm_obs=False,  # Picture has scaled the pixels, and all of them alike.
            compile=False,
        )
        if continuous:  # The critic's larger step is for the script's own, with its LayerNorm.
            args = replace(args, critic_lr_scale=1)
        script.check_settings(args)
        torch.manual_seed(seed)  # `learn` seeds the environments only.
        agent = cnn_agent(script, env, args)

    out.parent.mkdir(parents=True, exist_ok=True)
    recent: deque[float] = deque(maxlen=100)
    with closing(script.vectorise(make, agent, args)) as envs:
        for progress in script.learn(agent, envs, args):
            recent.extend(progress.returns)
            last = progress.steps + args.batch_size > total_timesteps
            if last or progress.steps % (10 * args.batch_size) == 0:
                torch.save(agent.state_dict(), draft := out.with_name(out.name + ".tmp"))
                draft.replace(out)  # A stop at any moment leaves a whole file.
                score = f"{np.mean(recent):.4g}" if recent else "not known yet"
                print(f"step {progress.steps}: return {score}, saved to {out}", flush=True)


def cnn_agent(script: Any, env: gym.Env, args: Any) -> Any:
    """The script's own agent, with CNNs for its actor and its critic."""
    agent = script.Agent(env, args)
    shape: Any = env.observation_space.shape
    # A tiny last layer starts with no action preferred.
    agent.actor = CNN(shape, agent.actor[-1].out_features, last_gain=0.01)
    agent.critic = CNN(shape, 1, last_gain=1.0)
    return agent


class CNN(nn.Module):
    """Two convolutions and two linear layers: (..., D) -> (..., outputs)."""

    def __init__(self, shape: tuple[int, int, int], outputs: int, last_gain: float) -> None:
        super().__init__()
        self.shape = channels, height, width = shape
        first = nn.Conv2d(channels, 16, kernel_size=4, stride=4)
        second = nn.Conv2d(16, 32, kernel_size=4, stride=2, padding=1)
        hidden = nn.Linear(32 * (height // 8) * (width // 8), 128)
        last = nn.Linear(128, outputs)
        for layer in first, second, hidden, last:
            nn.init.orthogonal_(layer.weight, last_gain if layer is last else 2**0.5)
            nn.init.zeros_(layer.get_parameter("bias"))
        self.layers = nn.Sequential(
            first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), hidden, nn.ReLU(), last
        )

    def forward(self, features: Tensor) -> Tensor:
        # The scripts hand over flat features, with any number of dimensions in front.
        images = features.reshape(-1, *self.shape)
        return self.layers(images).reshape(*features.shape[:-1], -1)


class Picture(gym.ObservationWrapper):
    """Makes any image (C, size, size), with values from 0 to 1. Stacked frames become channels."""

    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env)
        space = env.observation_space
        if not (isinstance(space, gym.spaces.Box) and len(space.shape) >= 2 and space.is_bounded()):
            raise ppo_discrete.RunError(
                f"observations in {space} are not images. Wrap the environment so that it gives "
                "a Box with finite bounds, of shape (H, W), (H, W, C) or (C, H, W)."
            )
        self.size, self.low, self.high = size, float(space.low.min()), float(space.high.max())
        # An image has fewer channels than rows or columns, which tells (H, W, C) from (C, H, W).
        self.channels_last = len(space.shape) >= 3 and space.shape[-1] < space.shape[-3]
        self.observation_space = gym.spaces.Box(0, 1, self.observation(space.low).shape)

    def observation(self, obs: Any) -> np.ndarray:
        image = np.array(obs, dtype=np.float32)
        if self.channels_last:
            image = np.moveaxis(image, -1, -3)
        image = image.reshape(-1, *image.shape[-2:])  # (C, H, W)
        if image.shape[1:] != (self.size, self.size):
            image = nn.functional.adaptive_avg_pool2d(torch.as_tensor(image), self.size).numpy()
        return (image - self.low) / (self.high - self.low)

    def __str__(self) -> str:
        raw, seen = self.env.observation_space.shape, self.observation_space.shape
        return f"Images of shape {raw}, which the agent sees as (C, H, W) = {seen}."


class Catch(gym.Env):
    """Two balls fall, and a paddle moves left or right. The green ball pays 1, and the red -1."""

    observation_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        # The board has 8 x 8 cells, and these are columns.
        self.green, self.red = self.np_random.choice(8, size=2, replace=False)
        self.paddle = int(self.np_random.integers(8))
        self.row = 0  # Of both balls.
        return self.draw(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.paddle = min(max(self.paddle + action, 0), 7)
        self.row += 1
        landed = self.row == 7
        prize = {self.green: 1.0, self.red: -1.0}.get(self.paddle, 0.0)
        return self.draw(), prize if landed else 0.0, landed, False, {}

    def draw(self) -> np.ndarray:
        cells = np.zeros((8, 8, 3), np.uint8)
        cells[7, self.paddle] = 255, 255, 255
        cells[self.row, self.red] = 255, 0, 0
        cells[self.row, self.green] = 0, 255, 0
        return cells.repeat(4, axis=0).repeat(4, axis=1)


gym.register("Catch-v0", f"{__name__}:Catch")

if __name__ == "__main__":
    sys.path.append(os.getcwd())  # For my_module:MyEnv-v0.
    try:
        tyro.cli(main)
    except (ppo_discrete.RunError, ppo_continuous.RunError, gym.error.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
