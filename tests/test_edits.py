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
from helpers import ALL, DICE, PPO, ROOT, VECTOR, curve, each, same_state, tiny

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


@pytest.mark.parametrize("title", DIFFS)
def test_every_diff_on_the_page_learns_evaluates_and_resumes(title):
    copy = edited(importlib.import_module(DIFFS[title][0]), *hunks(title))
    _, _, result = run(copy, "Target", run_dir="run", **LEARNS)
    assert result["reward_100"] > 0.75  # Chance is 0.5.
    assert copy.evaluate("run", episodes=20) == [1] * 20
    assert copy.resume("run", total_timesteps=1664)[1]["steps"] == 1664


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
        (ppo_continuous, "A shared encoder", "encoder.0.weight"),
        (ppo_continuous, "A std that depends on the state", "spread.0.weight"),
        (ppo_b_mujoco, "A std that depends on the state", "spread.0.weight"),
        (dice_ppo, "An encoder in a team", "encoder.weights.0"),
    ],
)
def test_the_policy_that_is_trained_is_the_one_that_plays(script, title, name, monkeypatch):
    """With the noise taken away, the environment must get just what `act` gives."""
    copy = edited(script, *hunks(title))
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda x, _: x.mean + x.stddev)
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    args = copy.Args(**tiny(script, "Counter", num_envs=1, init_log_std=-2, norm_obs=False))
    agent = copy.Agent(toy_envs.Counter(), args)
    for weight in agent.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    rollout = rollout_of(copy, agent, toy_envs.Counter, args, 3)
    expected = [agent.act(np.float32([x]), sample=True).item() for x in range(3)]
    assert rollout.action.clamp(-1, 1).flatten().tolist() == pytest.approx(expected, abs=1e-6)
    assert len(set(expected)) == 3
    assert name in run(copy)[1]


def test_a_teams_shared_encoder_learns_from_both_losses():
    copy = edited(dice_ppo, *hunks("An encoder in a team"))
    team, *_ = run(copy)
    training = copy.Training(team, team.args)
    for adam in training.actor_adam, training.critic_adam:
        assert any(x is team.encoder.weights[0] for x in adam.weights)


@pytest.mark.parametrize(
    ("script", "objective"), [(ppo_continuous, "kl-penalty"), (ppo_b_mujoco, "kl-barrier")]
)
def test_a_beta_policy_has_a_betas_kl(script, objective):
    copy = edited(script, *hunks("A Beta policy")[script is ppo_b_mujoco :])  # Its noise is fresh.
    copy.Normal = None
    agent, _, result = run(copy, objective=objective, learning_rate=0.01, total_timesteps=16)
    assert np.abs(toy_envs.received).max() < 1  # A Gaussian would be clipped to the bounds.
    assert 0 < curve(result["run_dir"], "losses/kl")[0][1] < 0.1
    policy = agent.policy(torch.randn(5, 1))
    again = copy.gaussian(policy.mean, policy.stddev)
    torch.testing.assert_close(again.base_dist.concentration1, policy.base_dist.concentration1)


@each(VECTOR)
def test_an_edit_to_sample_reaches_the_rollout(script):
    if script is ppo_discrete:
        change = "- torch.log(-torch.log(uniform))", "+ torch.tensor([0, 100])"
    elif script in GAUSSIAN:
        change = "return gaussian(self.actor(obs),", "return gaussian(100 + self.actor(obs),"
    elif script is dice_ppo:
        change = "torch.randn_like(policy.mean)", "100"
    elif script.SCRIPT == "ppo_general":
        change = "torch.randn_like(policy.amount.mean)", "100"
    else:
        change = "torch.randn_like(self.mean)", "(100 + 0 * self.mean)"
    run(edited(script, change), **{"learning_starts": 0} if script is dice_sac else {})
    assert {x.item() for x in toy_envs.received} == {1}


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


@each([*GAUSSIAN, *DICE])
def test_a_torch_optimiser_steps_and_is_saved(script):
    """Given torch's Adam in place of ours, a run and its resumption must end as ours do."""
    changes = hunks("Another optimiser in a team" if script in DICE else "Another optimiser")
    kept = 0.999 if script is dice_sac else 0.99
    swap = r"RMSprop\((.*)\)", rf"Adam(\1, betas=(0.9, {kept}), eps=1e-5)"
    copies = edited(script, *((old, re.sub(*swap, new)) for old, new in changes)), edited(script)
    agents = []
    for copy in copies:
        exact = {"precision": "float32"} if script is dice_sac else {}
        exact |= {"critic_lr_scale": 1, "std_lr_scale": 1} if script is not dice_sac else {}
        folder = run(copy, **exact)[2]["run_dir"]
        agents.append(copy.resume(folder, total_timesteps=48)[0].state_dict())
    torch.testing.assert_close(*agents, atol=1e-4, rtol=1e-3)


@each(PPO)
def test_one_more_number_is_logged(script):
    run(edited(script, *hunks("One more curve")), run_dir="run", learning_rate=0.01)
    assert [x > 1 for _, x in curve("run", "losses/largest_ratio")] == [True, True]


@each(ALL)
def test_dropout_is_on_in_the_update_and_nowhere_else(script, monkeypatch):
    call = ACTOR.get(script.SCRIPT, "self.actor(obs)")
    copy = edited(script, in_init(script, "self.drop = nn.Dropout()"), (call, f"self.drop({call})"))
    seen, update, updating = set(), copy.update, []
    monkeypatch.setattr(
        torch.nn.Dropout, "forward", lambda self, x: seen.add((self.training, any(updating))) or x
    )

    def watched(*arguments):
        updating.append(True)
        result = update(*arguments)
        updating.clear()
        return result

    copy.update = watched
    short = {"env_kwargs": {"max_num_frames_per_episode": 200}} if script is ppo_b_atari else {}
    agent, *_ = run(copy, run_dir="run", **short)
    copy.evaluate("run", episodes=1)
    agent.train().act(copy.make_env(agent.args).reset(seed=0)[0])
    assert seen == {(True, True), (False, False)}


@pytest.mark.parametrize("line", ["print('seen', ratio.shape[0])", "breakpoint()"])
def test_what_cannot_be_compiled_runs_as_it_is(line, capsys, monkeypatch):
    monkeypatch.setattr(sys, "breakpointhook", lambda: print("seen"))
    anchor = "    policy_loss, entropy = -objective.mean(), policy.entropy().mean()"
    copy = edited(ppo_continuous, after(anchor, f"    {line}"))
    agent, *_ = run(copy, compile=True)
    said = capsys.readouterr().out
    assert said.count("running uncompiled") == 1 and said.count("seen") == 4 + 2
    assert same_state(agent.state_dict(), run(copy)[0].state_dict())


def test_a_real_bug_keeps_its_traceback():
    bug = "ratio, batch.adv, args.clip_coef", "ratio, batch.adv[:3], args.clip_coef"
    with pytest.raises(RuntimeError, match="must match the size") as caught:
        run(edited(ppo_continuous, bug), compile=True, run_dir="run")
    assert caught.traceback[-1].name == "clipped_objective" and caught.value.__context__ is None
    assert not Path("run/checkpoint.pt").exists()


def test_an_edit_that_changes_only_the_draws_is_refused_by_the_stock_script():
    copy = edited(ppo_continuous, ("self.log_std.exp())", "2 * self.log_std.exp())"))
    folder = run(copy)[2]["run_dir"]
    for options in {}, {"max_episode_steps": 3}:
        with pytest.raises(ppo_continuous.RunError, match=f"script-{copy.SOURCE}.py"):
            ppo_continuous.evaluate(folder, env_kwargs=options)
    assert len(copy.evaluate(folder)) == 10


def test_a_copy_whose_noise_is_left_to_chance_opens_its_own_run():
    copy = edited(ppo_continuous, ("self.log_std.exp())", "self.log_std.exp() + np.random.rand())"))
    assert len(copy.evaluate(run(copy)[2]["run_dir"])) == 10


def test_a_run_names_the_copies_that_trained_it():
    first, second = edited(ppo_discrete), edited(ppo_discrete, *hunks("One more curve"))
    same, other = (run(copy)[2] for copy in (first, second))
    assert same["source"] == ppo_discrete.SOURCE != other["source"]
    _, both = second.resume(same["run_dir"], total_timesteps=48)
    assert (both["source"], both["file"]) == (f"{same['source']}+{other['source']}", "edit_1.py")


def test_a_policy_that_branches_on_chance_does_so_at_every_step():
    chance = "gaussian(self.actor(obs) + 99 * (np.random.rand() < 0.3),"
    copy = edited(ppo_continuous, ("gaussian(self.actor(obs),", chance))
    args = copy.Args(**tiny(ppo_continuous))
    agent = copy.Agent(toy_envs.Probe(), args)
    np.random.seed(0)
    rollout = rollout_of(copy, agent, toy_envs.Probe, args, 64)
    np.random.seed(0)
    assert (rollout.action[:, 0, 0] > 50).tolist() == (np.random.rand(64) < 0.3).tolist()


def test_state_that_collect_changes_reaches_the_next_action():
    changes = (
        ("gaussian(self.actor(obs),", "gaussian(self.actor(obs) + self.shift,"),
        after("    for _ in range(num_steps):", "        agent.shift = 100.0 * (_ // 8)"),
    )
    copy = edited(ppo_continuous, *changes)
    args = copy.Args(**tiny(ppo_continuous))
    agent = copy.Agent(toy_envs.Probe(), args)
    rollout = rollout_of(copy, agent, toy_envs.Probe, args, 64)
    assert (rollout.action[:, 0, 0] / 100).round().tolist() == [t // 8 for t in range(64)]
