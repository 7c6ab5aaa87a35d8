"""Export a run's agent as one ONNX file: raw observations in, the environment's actions out.

    python examples/export_policy.py ppo_continuous runs/swing policy.onnx

Using the file takes neither torch nor this project:

    session = onnxruntime.InferenceSession("policy.onnx")
    [actions] = session.run(["action"], {"obs": obs[None]})

Shapes: B observations, D observation features, A action dimensions, M choices, K agents in a team.
"""

import importlib.util
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import onnxruntime
import torch
import tyro
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn


class Policy(nn.Module):
    """`agent.act` for a batch, and all in torch, so that it can be traced."""

    def __init__(self, agent: Any, script: str) -> None:
        super().__init__()
        self.agent, self.script = agent, script
        if script.startswith("dice"):
            self.player = int(agent.best) if agent.args.agent is None else agent.args.agent

    def forward(self, obs: Tensor, action_mask: Tensor | None = None) -> Tensor:
        # In float64 up to here, as a reading of 1e8 +- 1 would lose its digits in float32.
        features = self.agent.normaliser(obs.reshape(obs.shape[0], -1).double())  # (B, D)
        return to_env(self.likeliest(features, action_mask), self.agent.to_env)

    def likeliest(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """The policy's own action, in the form that `agent.to_env` takes."""
        agent = self.agent
        if self.script == "ppo_discrete":
            illegal = agent.absent if mask is None else read_mask(mask, agent.absent)
            illegal = illegal.expand(features.shape[0], -1, -1)  # (B, A, M)
            return agent.policy(features, illegal).logits.argmax(-1)
        if not self.script.startswith("dice"):
            return agent.policy(features).mean
        features = features.expand(agent.size, -1, -1)  # (K, B, D)
        if self.script == "dice_sac":
            return agent.policy(features).centre()[self.player]
        illegal = torch.tensor(False) if mask is None else ~mask & mask.any(-1, keepdim=True)
        policy = agent.policy(features, illegal)
        return (policy.logits.argmax(-1) if agent.discrete else policy.mean)[self.player]


def read_mask(mask: Tensor, absent: Tensor) -> Tensor:
    """The illegal choices (B, A, M), from a flag for each choice. `absent` (A, M) is padding."""
    place = (~absent).flatten().long().cumsum(0).view_as(absent) - 1  # Of each choice in the mask.
    legal = mask[:, place] & ~absent
    # Some action has to be sent, so a dimension with no legal choice may take any.
    return ~legal & legal.any(-1, keepdim=True)


def to_env(action: Tensor, actions: Any) -> Tensor:
    """What the scripts' BoxActions and DiscreteActions do in NumPy."""
    space = actions.space
    action = action.reshape(action.shape[0], *space.shape)
    if isinstance(space, gym.spaces.Box):
        action = torch.tensor(actions.centre) + torch.tensor(actions.radius) * action.double()
        if space.dtype.kind != "f":
            action = action.round()
        action = action.maximum(torch.tensor(space.low).double())
        action = action.minimum(torch.tensor(space.high).double())
    else:
        action = torch.tensor(getattr(space, "start", 0)).long() + action
    return action.to(getattr(torch, space.dtype.name))


def export(agent: Any, script: str) -> bytes:
    """The contents of the ONNX file, for an agent of the script with this name."""
    if not isinstance(agent.space, gym.spaces.Box):
        sys.exit(
            "error: only observations in a Box can be exported. Train on an environment that is "
            "wrapped to give one, as by gymnasium.wrappers.FlattenObservation."
        )
    inputs = sample_inputs(agent, count=200)
    program: Any = torch.onnx.export(
        Policy(agent, script).eval(),
        tuple(torch.as_tensor(x) for x in inputs.values()),
        input_names=list(inputs),
        output_names=["action"],
        dynamic_shapes=[{0: "batch"} for _ in inputs],
        verbose=False,
    )
    ClearMetadataAndDocStringPass()(program.model)  # Its stack traces hold this machine's paths.
    model = program.model_proto.SerializeToString()
    check(model, agent, inputs)
    return model


def sample_inputs(agent: Any, count: int) -> dict[str, np.ndarray]:
    """Observations spread like those seen in training, and masks if the agent learned with them."""
    rng, space = np.random.default_rng(0), agent.space
    mean, std = agent.normaliser.mean.numpy(), agent.normaliser.var.sqrt().numpy()
    std = np.where(std > 0, std, 1)  # A feature that never varied has to count as 0 at any value.
    obs = rng.normal(mean, std, (count, len(mean))).reshape(count, *space.shape)
    inputs = {"obs": obs.clip(space.low, space.high).astype(space.dtype)}
    if getattr(agent, "masked", False):
        choices = int((~agent.absent).sum() if hasattr(agent, "absent") else agent.to_env.space.n)
        inputs["action_mask"] = rng.random((count, choices)) < 0.5
    return inputs


def check(model: bytes, agent: Any, inputs: dict[str, np.ndarray]) -> None:
    """Refuse a model that does not act as the agent does, as after an edit to `act`."""
    [actions] = onnxruntime.InferenceSession(model).run(["action"], inputs)
    masks = inputs.get("action_mask", [None] * len(actions))
    expected = [
        agent.act(obs, {"action_mask": mask})
        for obs, mask in zip(inputs["obs"], masks, strict=True)
    ]
    tolerance = 1e-3 * getattr(agent.to_env, "radius", 0)  # A discrete choice must be exact.
    if not np.allclose(actions, expected, rtol=0, atol=tolerance):
        sys.exit("error: the export does not act as agent.act does. Make `Policy` match that.")


def main(script: str, run_dir: Path, out: Path, /) -> None:
    """Export the agent of a run, or the best agent of a team, to ONNX.

    Args:
        script: The script that made the run, such as ppo_continuous, or your copy of it.
        run_dir: The folder of the run.
        out: A new file, such as policy.onnx.
    """
    if out.exists() or not out.parent.is_dir():
        sys.exit(f"error: {out} must be a new file, in a folder that exists.")
    module = import_script(script)
    # On some CPUs SAC computes partly in bfloat16, to be faster. The file is to be portable.
    changes = {"precision": "float32"} if module.SCRIPT == "dice_sac" else {}
    try:
        agent = module.load(run_dir, **changes)
    except module.RunError as error:
        sys.exit(f"error: {error}")
    model = export(agent, module.SCRIPT)
    out.write_bytes(model)

    print(f"Wrote {out}, which agrees with agent.act.")
    session = onnxruntime.InferenceSession(model)
    for port in *session.get_inputs(), *session.get_outputs():
        print(f"  {port.name}: {port.type} of shape {port.shape}")


def import_script(name: str) -> Any:
    """The script in the working folder if it is there, or else the installed one."""
    name = name.removesuffix(".py")
    if not name.isidentifier() or not importlib.util.find_spec(name):
        sys.exit(f"error: there is no script {name}, installed or in the working folder.")
    module = importlib.import_module(name)
    if not (hasattr(module, "vectorise") and hasattr(module, "load")):
        sys.exit(f"error: {name} is not supported. Name a script other than ppo_b_atari.")
    return module


if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())  # For your copy of a script, and for my_module:MyEnv-v0.
    # The exporter's remarks on torchvision and on its own internals concern no agent of ours.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
    warnings.filterwarnings("ignore", "# The axis name", UserWarning)
    tyro.cli(main)
