"""What a normaliser must do, as properties of the class and of the training that uses it."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dice_ppo
import dice_sac
import ppo_continuous
import ppo_discrete
import ppo_general
from helpers import DICE, VECTOR, each, near, t, tiny
from ppo_continuous import Normaliser
from toy_envs import SPACES

SEEDS = st.integers(0, 10**6)


def powers(least, most):
    return st.floats(least, most).map(lambda x: 10**x)


def fitted(*batches):
    normaliser = Normaliser(1)
    for batch in batches:
        normaliser.observe(torch.as_tensor(batch, dtype=torch.float64)[:, None])
    return normaliser


def z(normaliser, *values):
    return normaliser(torch.tensor(values, dtype=torch.float64)[:, None]).flatten()


def test_until_it_is_fitted_it_passes_values_on():
    assert z(fitted(), -10, 0, 0.25, 7).tolist() == [-10, 0, 0.25, 7]


@given(SEEDS, powers(-30, 30), st.floats(-1e11, 1e11))
def test_units_and_offsets_do_not_matter(seed, scale, shift):
    u = np.random.default_rng(seed).uniform(-1, 1, 300)
    x = scale * (shift + u)
    expected = (u - u.mean()) / u.std()
    assert near(z(fitted(*np.split(x, [50, 120])), *x), expected.tolist(), 1e-3)


@given(SEEDS, powers(-20, 4), st.sampled_from([np.float32, np.float64]))
def test_a_constant_counts_as_0_with_its_rounding_noise_and_wherever_it_goes(seed, c, dtype):
    angle = np.random.default_rng(seed).uniform(0, 6, (3, 100)).astype(dtype)
    normaliser = fitted(*(dtype(c) * np.hypot(np.sin(angle), np.cos(angle))))
    assert z(normaliser, c, 1.01 * c, -1e9).tolist() == [0, 0, 0]


def test_large_whole_numbers_are_no_rounding_noise():
    assert near(z(fitted([1e7, 1e7 + 1]), 1e7, 1e7 + 1), [-1, 1])


@given(SEEDS, powers(-6, 6), st.integers(2, 4))
def test_rare_values_stay_apart_and_within_a_networks_reach(seed, unit, count):
    x = np.zeros((10, 1000))
    x[:, :count] = np.random.default_rng(seed).integers(1, 3, (10, count))
    x[0, :2] = 1, 2
    none, one, two = z(fitted(*unit * x), 0, unit, 2 * unit)
    assert abs(none) < 0.1 and two - one > 1.5 and two < 4.5


def test_a_rare_flag_stands_out_but_not_without_limit():
    assert near(z(fitted([1] + [0] * 9999), 1), [10], 1e-3)


def test_the_floor_under_a_spread_sinks_once_the_peaks_have_stopped():
    peak, ordinary = [1] + [0] * 999, [-0.03, 0.03] * 500
    assert near(z(fitted(peak, *[ordinary] * 9), -0.03, 0.03), [-1, 1], 0.02)


@given(powers(1, 20))
def test_values_far_beyond_all_that_were_seen_keep_their_order_and_stay_moderate(x):
    one, two = z(fitted([-1, 1]), x, 2 * x)
    assert two - one == pytest.approx(10 * np.log(2), abs=1e-3) and two < 500


def test_a_terrible_start_fades():
    rng = np.random.default_rng(0)
    normaliser = fitted(*(rng.normal(0, 50 if i < 3 else 1, 1000) for i in range(100)))
    assert z(normaliser, 1) > 0.3  # With equal shares it would be 0.11.


def test_only_a_feature_whose_spread_has_fallen_to_a_tenth_fades():
    normaliser = Normaliser(2)
    normaliser.observe(t([-11, -9], [11, 9]))
    normaliser.observe(t([3, 3], [5, 5]))  # Shares of 3 / 4 and of 1 / 2.
    assert near(normaliser.mean, [3, 2])
    assert near(normaliser.var, [121 / 4 + 3 / 4 + 3, 81 / 2 + 1 / 2 + 4])


@pytest.mark.parametrize("first", [[0, 2], [3, 3]], ids=["varied", "constant"])
@given(st.floats(0, 1))
def test_following_part_of_the_way_moves_each_value_by_that_share(first, share):
    normaliser, x = fitted(first), (0, 1, 5)
    before = z(normaliser, *x)
    normaliser.observe(t([4], [8]))
    after = z(normaliser, *x)
    normaliser.follow(share)
    assert near(z(normaliser, *x), before.lerp(after, share).tolist())


def test_weights_saved_by_the_last_release_give_its_values():
    normaliser = Normaliser(3)
    mean, var = t(1, 5, 0).double(), t(4, 0, 9e-10).double()
    normaliser.load_state_dict({"mean": mean, "var": var, "count": torch.tensor(9)})
    assert near(normaliser(t([4, 6, 3e-5], [99, 5, -1])), [1.5, 0, 1, 10, 0, -10])


# ---- In training ---------------------------------------------------------------------------------


class Aim(gym.Env):
    """Shows x and a second feature. It pays for an action near x, or on its side."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, script, second=0.3, width=1.0):
        self.action_space = SPACES["discrete" if script is ppo_discrete else "box"]
        self.second, self.width = second, width

    def observe(self):
        self.x = self.width * self.np_random.uniform(-1, 1)
        return np.array([self.x, self.second])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        reward = -abs(np.ravel(action)[0] - self.x)
        return self.observe(), reward, self.steps == 10, False, {}


def opinionated(script, **changes):
    """An agent whose actions depend on all that it sees, as if someone had trained it."""
    extra = {"total_timesteps": 220, "precision": "float32"} if script is dice_sac else {}
    args = script.Args(**tiny(script, **extra | changes))
    agent = script.Agent(Aim(script), args)
    for weight in agent.actor.parameters():
        weight.data = 0.7 * torch.randn_like(weight)
    return agent, args


def learn(script, agent, args, make):
    for _ in script.learn(agent, script.vectorise(make, agent, args), args):
        pass


def actions(agent, second=0.3):
    agent = deepcopy(agent)
    agent.best = torch.tensor(0)  # Of a team, always the same member.
    return np.ravel([agent.act([x, second]) for x in np.linspace(-1, 1, 21)]).tolist()


@each(VECTOR)
@pytest.mark.parametrize("task", [{"second": 0.301}, {"width": 30}], ids=str)
def test_new_statistics_move_a_policy_no_more_than_the_update_does(script, task):
    agent, args = opinionated(script, learning_rate=1e-9)
    agent.normaliser.observe(t([-1, 0.3], [1, 0.3]).double().where(t(1, 0).bool(), 0.3))
    before = actions(agent)
    learn(script, agent, args, lambda: Aim(script, **task))
    assert actions(agent) == pytest.approx(before, abs=1e-3)
    assert actions(agent, 0.301) == pytest.approx(before, abs=1e-3)


@each([ppo_continuous, ppo_general, dice_ppo])
def test_an_actor_that_was_fitted_to_raw_values_keeps_its_ways(script):
    agent, args = opinionated(script, learning_rate=1e-9)
    before = actions(agent)
    assert np.std(before) > 0.1
    learn(script, agent, args, lambda: Aim(script, width=0.1))
    assert np.abs(np.subtract(actions(agent), before)).mean() < 0.1


@each(VECTOR)
def test_an_agent_that_learns_takes_on_new_statistics(script):
    extra = {} if script is dice_sac else {"total_timesteps": 320}
    agent, args = opinionated(script, learning_rate=0.02, **extra)
    agent.normaliser.observe(t([-1, 0.3], [1, 0.3]))
    learn(script, agent, args, lambda: Aim(script, width=4))
    assert agent.normaliser.gain[0] == pytest.approx(3**0.5 / 4, rel=0.3)


@each(VECTOR)
def test_an_observation_that_never_changes_still_trains_every_layer_of_the_critic(script):
    args = script.Args(**tiny(script))
    agent = script.Agent(Aim(script), args)
    critic = agent.critics.twins[0] if script is dice_sac else agent.critic
    middle = critic.weights[1] if script in DICE else critic[3].weight
    before = middle.detach().clone()
    learn(script, agent, args, lambda: Aim(script, width=0))
    assert (middle - before).abs().max() > 1e-4


# ---- Images --------------------------------------------------------------------------------------


def seen_by_the_cnn(eye, images):
    found = []
    with eye.cnn.register_forward_pre_hook(lambda _, x: found.append(x[0])):
        eye(images)
    return found[0]


@pytest.mark.parametrize("bad", [255, 65_535, -1e12])
def test_one_bad_pixel_blinds_no_other(bad):
    eye, images = ppo_general.Eye((1, 8, 8), 4), 1 + 2 * torch.rand(200, 1, 8, 8)
    images[0, 0, 0, 0] = bad
    eye.observe(images)
    assert seen_by_the_cnn(eye, images).std(0).flatten()[1:].min() > 0.7


@pytest.mark.parametrize("large", [1, 5])
def test_every_column_of_a_table_is_seen_whatever_its_units(large):
    eye, tables = ppo_general.Eye((2, 5, 6), 4), torch.rand(200, 2, 5, 6)
    tables[..., :large] *= 10_000
    eye.observe(tables)
    spreads = seen_by_the_cnn(eye, tables).std(0)
    assert spreads.min() > 0.2 and spreads.max() < 1.1


def test_an_object_is_seen_where_none_has_been_before():
    eye, images = ppo_general.Eye((1, 8, 8), 4), torch.zeros(200, 1, 8, 8)
    images[:5, 0, 0, 0] = 255
    eye.observe(images)
    seen = seen_by_the_cnn(eye, torch.full((1, 1, 8, 8), 255.0))
    assert seen.min() > 5
