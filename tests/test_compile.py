"""The update is one graph, gives the same result compiled, and stays on its device."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch

import dice_sac
import ppo_b_atari
import ppo_discrete
from benchmarks.studies import flags
from helpers import ALL, each, run_python, same_state, saved, tiny, train

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def exact(script):
    return {"precision": "float32"} if script in (dice_sac, ppo_b_atari) else {}


def assert_close(agent, other):
    torch.testing.assert_close(agent.state_dict(), other.state_dict(), atol=2e-5, rtol=1e-3)


@each(ALL)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_compiled_equals_eager_and_compiles_once(script, device, capsys):
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled, _ = train(script, compile=True, device=device, **exact(script))
    assert "uncompiled" not in capsys.readouterr().out
    assert torch._dynamo.eval_frame._debug_get_cache_entry_list(script.update.__code__)
    assert_close(compiled, train(script, device=device, **exact(script))[0])


@each(ALL)
def test_without_a_compiler_it_says_so_and_runs(script, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    agent, _ = train(script, compile=True)
    assert "No C++ compiler" in capsys.readouterr().out
    assert same_state(agent.state_dict(), train(script)[0].state_dict())


def test_a_compiler_that_fails_costs_one_line():
    variables = {"CXX": "/bin/false", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())}
    words = flags(tiny(ppo_discrete, compile=True, run_dir="run"))
    code, output = run_python(ppo_discrete.__file__, *words, env=variables)
    assert code == 0 and output.count("running uncompiled") == 1, output
    assert "Traceback" not in output
    assert same_state(saved("run")["state"]["agent"], train(ppo_discrete)[0].state_dict())


@each(ALL)
def test_the_update_never_leaves_its_device(script, updates):
    """Meta tensors hold no data, so reading one on the host, or mixing in a CPU one, raises."""
    update, calls = script.update, updates(script)
    train(script)
    memo = {}
    modules = [x for x in calls[0].values() if isinstance(x, torch.nn.Module)]
    for module in modules:
        for weight in module.parameters():
            memo[id(weight)] = torch.nn.Parameter(weight.to("meta"), weight.requires_grad)
        for buffer in module.buffers():
            memo[id(buffer)] = buffer.to("meta")
    for tensor in torch.utils._pytree.tree_leaves(calls[0]):
        if isinstance(tensor, torch.Tensor):
            memo[id(tensor)] = tensor.to("meta")
    agent, *rest = deepcopy(calls[0], memo).values()
    update(agent, *rest)
    assert all(weight.is_meta for weight in agent.parameters())


@needs_gpu
@each(ALL)
def test_an_agent_from_the_gpu_acts_the_same_on_the_cpu(script):
    agent, result = train(script, device="cuda")
    obs, _ = script.make_env(script.read_checkpoint(result["run_dir"])[0]).reset(seed=0)
    assert script.load(result["run_dir"]).act(obs) == pytest.approx(agent.act(obs), abs=1e-4)
