"""A reader's edits take effect. Each test edits a copy, mostly by docs/modify.md, and trains it."""

import importlib.util
import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import dice_ppo
import dice_sac
import ppo_b_atari
import ppo_b_mujoco
import ppo_continuous
import ppo_discrete
import toy_envs
from helpers import ALL, DICE, PPO, ROOT, curve, each, tiny, train

PAGE = (ROOT / "docs/modify.md").read_text("utf-8")
DIFFS = {
    title: (name, diff)
    for title, name, diff in re.findall(r"## (.*?)\n.*?```diff\n--- (\w+).py\n(.*?)```", PAGE, re.S)
}
GAUSSIAN = [ppo_continuous, ppo_b_mujoco]
LEARNS = {"total_timesteps": 1536, "num_steps": 64, "update_epochs": 5, "learning_rate": 0.01}

ACTOR = {"ppo_b_atari": "self.actor(hidden)", "ppo_general": "self.actor(x)"}


def hunks(title):
    """The diff under a heading of the page, as pairs of old and new text."""
    return [
        ["".join(x[1:] for x in hunk.splitlines(True) if x[0] in signs) for signs in (" -", " +")]
        for hunk in DIFFS[title][1].split("@@\n")
    ]


def edited(script, *changes):
    text = Path(script.__file__).read_text("utf-8")
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    path = Path(f"edit_{len(list(Path().glob('edit_*')))}.py").absolute()
    path.write_text(text, "utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    copy = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    copy.original = script
    return copy


def run(copy, *args, **changes):
    """Train the copy. Gives the agent, the names of the weights that moved, and the results."""
    first, init = {}, copy.Agent.__init__

    def watched(agent, *arguments):
        init(agent, *arguments)
        first.update({name: x.detach().clone() for name, x in agent.named_parameters()})

    copy.Agent.__init__ = watched
    agent, result = copy.train(copy.Args(**tiny(copy.original, *args, **changes)))
    copy.Agent.__init__ = init
    moved = {name for name, x in agent.named_parameters() if not torch.equal(x, first[name])}
    return agent, moved, result


def after(line, new):
    return line, f"{line}\n{new}"


def in_init(script, *lines):
    anchor = "        self.trunk = " if script is ppo_b_atari else "        self.actor = "
    return anchor, "".join(f"        {line}\n" for line in lines) + anchor


TABLE = "A table of like things"  # It needs a task of its own.
SOAP = "An optimiser of your own"  # Its step stays uncompiled.


@pytest.mark.parametrize("title", [title for title in DIFFS if title != TABLE])
def test_every_recipe_learns_evaluates_and_resumes_compiled(title, graphs, capsys):
    copy = edited(importlib.import_module(DIFFS[title][0]), *hunks(title))
    _, _, result = run(copy, "Target", run_dir="run", **LEARNS)
    assert result["reward_100"] > 0.75  # Chance is 0.5.
    assert copy.resume("run", total_timesteps=1792, compile=True)[1]["steps"] == 1792
    assert len(graphs) in ([1] if title == SOAP else [2, 3])
    assert "uncompiled" not in capsys.readouterr().out
    assert copy.evaluate("run", episodes=20) == [1] * 20


def test_soap_makes_a_steady_gradient_equally_strong_in_all_its_directions():
    copy, state = edited(ppo_continuous, *hunks(SOAP)), {}
    left, right = torch.linalg.qr(torch.randn(2, 3, 3, generator=torch.manual_seed(0))).Q
    grad = left @ torch.diag(torch.tensor([0.3, 0.2, 0.1])) @ right
    for _ in range(25):
        torch.testing.assert_close(
            copy.soap_direction(grad, state), left @ right, atol=0.01, rtol=0
        )


def test_an_encoder_that_rows_share_learns_to_schedule_where_a_flat_network_has_yet_to():
    task = {"env_id": "benchmarks.tasks.jobs:Jobs-v0", "env_kwargs": {}, "hidden_size": 16}
    settings = task | LEARNS | {"total_timesteps": 4096, "num_envs": 8, "num_minibatches": 2}
    copy = edited(ppo_discrete, *hunks(TABLE))
    run(copy, run_dir="table", **settings)
    train(ppo_discrete, run_dir="flat", **settings)
    shared, flat = copy.evaluate("table", 50), ppo_discrete.evaluate("flat", 50)
    assert np.mean(shared) > -230 and np.mean(flat) < -300  # The task's rule earns about -170.


class Toll(toy_envs.Target):
    """Target, where the side that pays has a cost of 10 as well."""

    def step(self, action):
        obs, reward, *flags, _ = super().step(action)
        return obs, reward, *flags, {"cost": 10 * reward} if reward else {}


gym.register("Toll-v0", Toll)


def test_a_cost_from_info_reaches_its_critic_and_turns_the_agent_round():
    changes = hunks("A new signal, with a critic of its own")
    algorithm = Path(ppo_continuous.__file__).read_text("utf-8").partition("# ---- Parts")[0]
    assert all(old in algorithm for old, _ in changes)
    copy, longer = edited(ppo_continuous, *changes), LEARNS | {"num_minibatches": 3}
    for cost_coef, score in (0, 1), (1, 0):
        agent, _, result = run(copy, env_id="Toll-v0", cost_coef=cost_coef, **longer)
        assert copy.evaluate(result["run_dir"]) == [score] * 10
        fear = agent.cost_critic(torch.tensor([[-1.0], [1.0]]))
        assert fear.flatten().tolist() == pytest.approx([10 * score] * 2, abs=4)


def rollout_of(copy, agent, make, args, steps):
    simulator = copy.Simulator(copy.vectorise(make, agent, args), agent, args, 0)
    return copy.collect(agent, simulator, steps)


@pytest.mark.parametrize(
    ("script", "title", "name"),
    [
        (ppo_continuous, "A std that depends on the state", "spread.0.weight"),
        (ppo_b_mujoco, "A std that depends on the state", "spread.0.weight"),
        (dice_ppo, "An encoder in a team", "encoder.weights.0"),
    ],
)
def test_the_policy_that_is_trained_is_the_one_that_plays(script, title, name, monkeypatch):
    """With the noise taken away, the environment must get just what `act` gives."""
    copy = edited(script, *hunks(title))
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda x, _: x.mean + x.stddev)
    args = copy.Args(**tiny(script, "Counter", num_envs=1, init_log_std=-2, norm_obs=False))
    agent = copy.Agent(toy_envs.Counter(), args)
    for weight in agent.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    rollout = rollout_of(copy, agent, toy_envs.Counter, args, 3)
    expected = [agent.act(np.float32([x]), sample=True).item() for x in range(3)]
    assert rollout.action.clamp(-1, 1).flatten().tolist() == pytest.approx(expected, abs=1e-6)
    assert len(set(expected)) == 3
    assert name in run(copy)[1]


@each(ALL)
def test_new_unused_and_frozen_parameters(script):
    one = "torch.ones(args.num_agents, 1, 1)" if script in DICE else "torch.ones(())"
    added = in_init(
        script,
        f"self.gain = nn.Parameter({one})",
        f"self.critic_of_nothing = nn.Parameter({one})",
        f"self.frozen = nn.Parameter({one}, requires_grad=False)",
    )
    call = ACTOR.get(script.SCRIPT, "self.actor(obs)")
    _, moved, _ = run(edited(script, added, (call, f"(self.gain * self.frozen * {call})")))
    assert moved & {"gain", "critic_of_nothing", "frozen"} == {"gain"}


@pytest.mark.parametrize(
    "use",
    [
        ("return self.critic(obs).squeeze(-1)", "return self.new * self.critic(obs).squeeze(-1)"),
        ("- team.kl_coef * kl", "- team.new * kl"),
    ],
)
def test_a_teams_new_parameter_is_trained_whatever_uses_it(use):
    added = in_init(dice_ppo, "self.new = nn.Parameter(torch.ones(args.num_agents, 1))")
    assert "new" in run(edited(dice_ppo, added, use))[1]


@each(DICE)
def test_a_weight_that_a_team_cannot_split_is_refused(script):
    copy = edited(script, in_init(script, "self.plain = nn.Linear(3, 3)"))
    with pytest.raises(copy.RunError, match="first dimension of 2"):
        run(copy)


@each(PPO)
def test_one_more_number_is_logged(script):
    run(edited(script, *hunks("One more curve")), run_dir="run", learning_rate=0.01)
    (_, first), _ = curve("run", "losses/largest_ratio")
    assert first > 1


@each(ALL)
def test_dropout_is_on_in_the_update_and_nowhere_else(script, monkeypatch):
    call = ACTOR.get(script.SCRIPT, "self.actor(obs)")
    copy = edited(script, in_init(script, "self.drop = nn.Dropout()"), (call, f"self.drop({call})"))
    seen, update, updating = set(), copy.gradient_step, []
    monkeypatch.setattr(
        torch.nn.Dropout, "forward", lambda self, x: seen.add((self.training, any(updating))) or x
    )

    def watched(*arguments):
        updating.append(True)
        result = update(*arguments)
        updating.clear()
        return result

    copy.gradient_step = watched
    agent, *_ = run(copy, run_dir="run")
    copy.evaluate("run", episodes=1)
    agent.train().act(copy.make_env(agent.args).reset(seed=0)[0])
    assert seen == {(True, True), (False, False)}


def test_a_teams_shared_encoder_learns_from_both_losses():
    copy = edited(dice_ppo, *hunks("An encoder in a team"))
    assert "encoder.weights.0" in run(copy, vf_coef=0)[1]
    copy.actor_losses = lambda *x, real=copy.actor_losses: {k: 0 * v for k, v in real(*x).items()}
    moved = run(copy)[1]
    assert "encoder.weights.0" in moved and "actor.weights.0" not in moved


@pytest.mark.parametrize("title", ["A Beta policy", "A tanh-squashed Gaussian"])
@pytest.mark.parametrize(
    ("script", "objective"), [(ppo_continuous, "kl-penalty"), (ppo_b_mujoco, "kl-barrier")]
)
def test_the_recipes_policies_have_an_exact_kl(script, objective, title):
    copy = edited(script, *hunks(title))
    _, _, result = run(copy, objective=objective, learning_rate=0.01, total_timesteps=16)
    assert np.abs(toy_envs.received).max() < 1  # A Gaussian would be clipped to the bounds.
    assert 0 < curve(result["run_dir"], "losses/kl")[0][1] < 0.1


class Bare:
    """A distribution with nothing but what the manual says is needed."""

    def __init__(self, real):
        self.log_prob, self.entropy = real.log_prob, real.entropy
        for name in ("rsample", "mean") if real.has_rsample else ("sample", "mode"):
            setattr(self, name, getattr(real, name))


@each([*PPO, dice_sac, ppo_b_atari])
def test_only_the_policy_knows_the_distribution(script, monkeypatch):
    limit = {"max_kl": 0.02} if script is ppo_continuous else {}
    expected, policy = train(script, **limit)[0].state_dict(), script.Agent.policy
    monkeypatch.setattr(script.Agent, "policy", lambda *x, **k: Bare(policy(*x, **k)))
    agent, result = train(script, **limit)
    torch.testing.assert_close(agent.state_dict(), expected, atol=1e-3, rtol=0)
    assert len(script.evaluate(result["run_dir"], 1, sample=True)) == 1


@each(ALL)
def test_another_optimiser_steps_by_the_groups_multiples_and_is_saved(script, monkeypatch, updates):
    make = script.make_optimizer

    def sgd(agent, args):
        groups = make(agent, args).param_groups
        own = [{key: x[key] for key in ("params", "lr_scale") if key in x} for x in groups]
        return torch.optim.SGD(own, momentum=0.5)

    monkeypatch.setattr(script, "make_optimizer", sgd)
    calls = updates(script)
    wanted = {"critic_lr_scale": 3, "std_lr_scale": 2}
    scales = {name: x for name, x in wanted.items() if hasattr(script.Args, name)}
    train(script, run_dir="run", learning_rate=0.01, **scales)
    rates = {round(float(group["lr"]), 5) for group in calls[0]["optimizer"].param_groups}
    assert rates == {round(0.01 * x, 5) for x in (1, *scales.values())}
    calls.clear()
    script.resume("run", total_timesteps=48)
    assert any(x["momentum_buffer"].any() for x in calls[0]["optimizer"].state.values())


ZERO_GRAD = "    optimizer.zero_grad()\n"
IN_THE_LOSS = "    policy_loss = -objective.mean()"


@pytest.mark.parametrize(
    "changes",
    [
        [after(IN_THE_LOSS, "    print(ratio.shape[0])")],
        [("    loss.backward()", "    print()\n    (loss + agent.log_std.sum()).backward()")],
        [(ZERO_GRAD, ""), ("    loss.backward()", ZERO_GRAD + "    loss.backward()")],
        [
            after(IN_THE_LOSS, "    policy_loss = policy_loss + 0 * len(agent.phase)"),
            after(
                "        # 1. Play for a while, and scale what the networks will see of it.",
                "        agent.phase = 'a' * iteration",
            ),
        ],
        [("def compute_loss(", "@torch.compiler.disable\ndef compute_loss(")],
    ],
    ids=[
        "a print",
        "a print between two terms",
        "zero_grad after the loss",
        "text that keeps changing",
        "a loss left out",
    ],
)
def test_what_cannot_be_compiled_says_so_and_learns_the_same(changes, graphs, capfd):
    copy = edited(ppo_continuous, *changes)
    with torch._dynamo.config.patch(recompile_limit=2):  # The usual 8 only takes longer to reach.
        agent, *_ = run(copy, compile=True, total_timesteps=5 * 16)
    said = capfd.readouterr()
    assert said.out.count("running uncompiled") == 1 and not said.err
    eager, *_ = run(copy, total_timesteps=5 * 16)
    torch.testing.assert_close(agent.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-3)


def test_a_real_bug_keeps_its_traceback():
    bug = "ratio, batch.adv, args.clip_coef", "ratio, batch.adv[:3], args.clip_coef"
    with pytest.raises(RuntimeError, match="must match the size") as caught:
        run(edited(ppo_continuous, bug), compile=True, run_dir="run")
    assert caught.traceback[-1].name == "clipped_objective" and caught.value.__context__ is None
    assert not Path("run/checkpoint.pt").exists()


def test_an_edit_that_changes_only_the_draws_is_refused_by_the_stock_script():
    copy = edited(ppo_continuous, ("self.log_std.exp(),", "2 * self.log_std.exp(),"))
    folder = run(copy)[2]["run_dir"]
    for options in {}, {"max_episode_steps": 3}:
        with pytest.raises(ppo_continuous.RunError, match=f"script-{copy.SOURCE}.py"):
            ppo_continuous.evaluate(folder, env_kwargs=options)
    assert len(copy.evaluate(folder)) == 10


def test_a_copy_whose_noise_is_left_to_chance_opens_its_own_run():
    copy = edited(ppo_continuous, ("self.log_std.exp(),", "self.log_std.exp() + np.random.rand(),"))
    assert len(copy.evaluate(run(copy)[2]["run_dir"])) == 10


def test_a_run_names_the_copies_that_trained_it():
    first, second = edited(ppo_discrete), edited(ppo_discrete, *hunks("One more curve"))
    same, other = (run(copy)[2] for copy in (first, second))
    assert same["source"] == ppo_discrete.SOURCE != other["source"]
    _, both = second.resume(same["run_dir"], total_timesteps=48)
    assert (both["source"], both["file"]) == (f"{same['source']}+{other['source']}", "edit_1.py")
