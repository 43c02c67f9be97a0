"""A model solution of assignment 4."""

import gymnasium
import numpy as np

import prgym

SAFE_THRESHOLD = 2.67


class ZTestStop(gymnasium.Wrapper):
    """Every `every` visitors, terminates the episode if two arms' means are over `threshold` standard errors apart."""

    def __init__(self, env, every=100, threshold=1.96):
        super().__init__(env)
        self.every, self.threshold = every, threshold

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.env.unwrapped.visitors % self.every == 0:
            seen = prgym.Observation(observation)
            if abs(seen.mean[1] - seen.mean[0]) > self.threshold * np.sqrt(np.sum(seen.variance / seen.count)):
                terminated, info = True, info | {"winner": int(seen.mean.argmax())}
        return observation, reward, terminated, truncated, info


def false_alarms(every, threshold, runs, seed):
    """The share of `runs` tests of two equal arms, of 2,000 visitors at most, that the wrapper terminates."""
    env = gymnasium.make("prgym/Checkout-v0", scenario={"bernoulli": [0.5, 0.5]}, delay="none", horizon=2000)
    env = ZTestStop(env, every, threshold)
    alarms = 0
    for run in range(runs):
        env.reset(seed=seed + run)
        for visitor in range(2000):
            if env.step(visitor % 2)[2]:
                alarms += 1
                break
    return alarms / runs
