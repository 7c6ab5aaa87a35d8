"""--paper and Args.paper give the values of the papers' tables."""

from dataclasses import fields, make_dataclass

import pytest
import torch

import dice_ppo
import dice_sac
import ppo_b_atari
import ppo_b_mujoco
from helpers import each, saved, tiny
from ppolab.runs.settings import flags

SCRIPTS = [ppo_b_mujoco, ppo_b_atari, dice_ppo, dice_sac]


def holds(args, **values):
    assert {name: getattr(args, name) for name in values} == values


def test_ppo_b_on_atari_is_its_table_4():
    args = ppo_b_atari.Args.paper()
    holds(args, num_steps=128, learning_rate=2.5e-4, anneal_lr=True, update_epochs=3, gamma=0.99)
    holds(args, gae_lambda=0.95, num_envs=16, ent_coef=0.01, barrier_mu=1, barrier_delta=0.5)
    holds(args, clip_coef=0.1, precision="float32", motion_gain=0, shrink_to=0, vf_clip_coef=0.1)
    assert args.batch_size / args.num_minibatches == 32 * 8 and 4 * args.total_timesteps == 40e6
    one = ppo_b_atari.torch.ones(1)
    assert args.vf_coef * ppo_b_atari.squared_error(one, 4 * one) == 1 * 3**2


def test_ppo_b_on_mujoco_is_its_table_6():
    args = ppo_b_mujoco.Args.paper()
    holds(args, num_steps=2048, first_lr=3e-4, anneal_lr=True, update_epochs=10, gamma=0.99)
    holds(args, gae_lambda=0.95, barrier_mu=1, barrier_delta=0.5, num_envs=16, hidden_size=64)
    holds(args, total_timesteps=10e6, objective="barrier", activation="tanh", norm_critic=False)
    holds(args, recomputes=False, critic_lr_scale=1, std_lr_scale=1)
    assert args.batch_size / args.num_minibatches == 64


@each(SCRIPTS)
def test_it_inherits_no_default_that_affects_learning(script):
    changed = [(x.name, object, "another default") for x in fields(script.Args)]
    args = make_dataclass("Args", changed, bases=(script.Args,), frozen=True).paper()
    inherited = {name for name, x in vars(args).items() if x == "another default"}
    of_the_run = {"env_kwargs", "action_range", "action_masks", "seed", "agent", "batched"}
    # init_log_std replaces init_noise.
    assert inherited <= script.FREE_SETTINGS - {"total_timesteps"} | of_the_run | {"init_noise"}


@each([ppo_b_mujoco, ppo_b_atari])
@pytest.mark.parametrize("objective", ["barrier", "clip"])
def test_both_objectives_see_each_minibatchs_advantages_standardised(script, objective, updates):
    args = script.Args.paper(**tiny(script, objective=objective))
    holds(args, clip_vloss=True, max_grad_norm=0.5)
    calls = updates(script)
    script.train(args)
    call = {name: x for name, x in calls[-1].items() if name not in ("optimizer", "rows")}
    batch = call.pop("batch")

    def loss(adv):
        return script.compute_loss(batch=batch._replace(adv=adv), **call)[1]["policy_loss"].item()

    adv = torch.randn_like(batch.adv)
    assert loss(5 * adv + 3) == pytest.approx(loss(adv), abs=1e-6)
    assert loss(-adv) != pytest.approx(loss(adv), abs=1e-6)


@each(SCRIPTS)
def test_adam_has_its_usual_memory(script):
    args = script.Args.paper(**tiny(script))
    optimizer = script.make_optimizer(script.Agent(script.make_env(args), args), args)
    assert optimizer.defaults["betas"] == (0.9, 0.999)


def test_the_papers_normalisers_are_plain_running_statistics():
    args = ppo_b_mujoco.Args.paper(**tiny(ppo_b_mujoco, "Shifted", learning_rate=1e-20))
    agent = ppo_b_mujoco.Agent(ppo_b_mujoco.make_env(args), args)
    start = 1e4 * torch.randn(16, 1).double()
    agent.normaliser.observe(start)
    training = ppo_b_mujoco.Training(agent, args)
    list(ppo_b_mujoco.learn(agent, ppo_b_mujoco.make_envs(agent, args), args, training))
    mean = (start.mean().item() + 2 * 1000) / 3
    assert agent.normaliser.centre.item() == pytest.approx(mean, abs=10)
    assert not training.reward_scaler.returns.fades


@pytest.mark.parametrize(
    ("task", "fragment", "batch", "minibatch", "steps"),
    [
        ("HalfCheetah", 50, 2048, 64, 5e6),
        ("Ant", 50, 2048, 64, 5e6),
        ("Walker2d", 200, 10_000, 100, 5e7),
        ("Hopper", 200, 10_000, 100, 5e7),
        ("Humanoid", 50, 2048, 64, 2e7),
    ],
)
def test_dice_is_its_tables_2_and_3(task, fragment, batch, minibatch, steps):
    args = dice_ppo.Args.paper(f"{task}-v5")
    holds(args, num_agents=5, kl_coef=1, update_epochs=10, first_lr=1e-4, tau=0.005)
    holds(args, max_grad_norm=10, diversity_value_network=False, norm_adv=False, anneal_lr=False)
    holds(args, delayed_update=True, two_side_clip=True, hidden_size=256, activation="relu")
    holds(args, num_steps=fragment, total_timesteps=steps, diversity_weight=1, std_lr_scale=1)
    holds(args, kl_floor=False)
    assert args.batch_size == batch - batch % (5 * fragment)  # Whole fragments for five agents.
    assert args.batch_size // args.num_minibatches == minibatch


def test_dice_sac_is_its_table_4():
    args = dice_sac.Args.paper()
    holds(args, num_agents=5, batch_size=256, total_timesteps=1e6, learning_starts=10_000)
    holds(args, learning_rate=3e-4, tau=0.005, hidden_size=256, diversity_weight=1)


@each(SCRIPTS)
def test_other_flags_override_it_even_with_the_scripts_own_default(script, command):
    back = {ppo_b_atari: "vf_coef", dice_sac: "tau"}.get(script, "gamma")
    changes = tiny(script) | {back: getattr(script.Args, back)}
    assert changes[back] != getattr(script.Args.paper(), back)
    words = [*flags(changes), "--paper"]
    assert command(script, *words, "--run-dir", "run")[0] == 0
    assert saved("run")["settings"] == vars(script.Args.paper(**changes))
    assert command(script, *words, "--resume", "run")[0] == 0  # As `ppolab compare` resumes.


def test_the_flag_picks_the_setting_of_the_task(command, monkeypatch):
    def train(args):
        assert args == dice_ppo.Args.paper("Hopper-v5", seed=2) and args.num_steps == 200
        raise dice_ppo.RunError("checked")

    monkeypatch.setattr(dice_ppo, "train", train)
    assert "checked" in command(dice_ppo, "--paper", "--env-id", "Hopper-v5", "--seed", "2")[1]
