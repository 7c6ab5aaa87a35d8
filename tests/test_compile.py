"""The update is one graph, and gives the same result compiled."""

from pathlib import Path

import pytest
import torch

import dice_sac
import ppo_b_atari
import ppo_b_mujoco
import ppo_continuous
import ppo_discrete
from helpers import ALL, ROOT, each, having, run_python, same_state, saved, tiny, train

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    """Torch remembers each KL formula that it has looked up, and cannot compile the search."""
    monkeypatch.setattr(torch.distributions.kl, "_KL_MEMOIZE", {})


def exact(script):
    return {"precision": "float32"} if script in (dice_sac, ppo_b_atari) else {}


def assert_close(agent, other):
    torch.testing.assert_close(agent.state_dict(), other.state_dict(), atol=2e-5, rtol=1e-3)


@having("update")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_compiled_equals_eager_and_compiles_once(script, device, capsys):
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled, _ = train(script, compile=True, device=device, **exact(script))
    assert "uncompiled" not in capsys.readouterr().out
    assert torch._dynamo.eval_frame._debug_get_cache_entry_list(script.update.__code__)
    assert_close(compiled, train(script, device=device, **exact(script))[0])


def test_a_missing_compiler_costs_one_line():
    variables = {"CXX": "/no/such/compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("new").absolute())}
    settings = tiny(ppo_discrete, compile=True, run_dir="run")
    program = f"import sys; sys.path.append({str(ROOT)!r}); from ppo_discrete import Args, train\n"
    code, output = run_python("-c", f"{program}train(Args(**{settings}))", env=variables)
    assert code == 0 and output.count("running uncompiled") == 1, output
    assert "Traceback" not in output and len(output.splitlines()) < 10, output
    assert same_state(saved("run")["state"]["agent"], train(ppo_discrete)[0].state_dict())


@pytest.mark.parametrize(
    ("script", "objective"),
    [(ppo_discrete, "clip"), (ppo_continuous, "kl-penalty"), (ppo_b_mujoco, "barrier")],
)
def test_the_update_is_one_graph_that_is_traced_once(script, objective, monkeypatch, capsys):
    """Tracing finds breaks and recompiles, and costs far less than generating code."""
    graphs, compile = [], torch.compile

    def trace(function, options, **rest):
        return compile(function, backend=lambda graph, _: graphs.append(graph) or graph, **rest)

    monkeypatch.setattr(torch, "compile", trace)
    train(script, compile=True, objective=objective)
    assert len(graphs) == 1 and "uncompiled" not in capsys.readouterr().out


@needs_gpu
@each(ALL)
def test_an_agent_from_the_gpu_acts_the_same_on_the_cpu(script):
    agent, result = train(script, device="cuda")
    obs, _ = script.make_env(agent.args).reset(seed=0)
    assert script.load(result["run_dir"]).act(obs) == pytest.approx(agent.act(obs), abs=1e-4)
