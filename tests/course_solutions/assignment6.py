"""A model solution of assignment 6."""

import numpy as np

import prgym

DAY = 86_400


def exposure(ages, mean_wait):
    """How many of these visitors would have bought by now, if all were buyers. Both arguments are in seconds."""
    return np.sum(1 - np.exp(-ages / mean_wait))


def choose(purchases, exposures, rng):
    """The arm to show, from arrays with a number for each."""
    return np.argmax(rng.beta(1 + purchases, 1 + np.maximum(exposures - purchases, 0)))


class Patient(prgym.Agent):
    mean_wait: float = 2 * DAY

    def reset(self, seed=None):
        self.times, self.arms = [], []  # Of each step so far.

    def act(self, observation):
        seen = prgym.Observation(observation)
        ages, arms = self.seconds - np.array(self.times), np.array(self.arms)
        per_step = seen.visitors / max(len(arms), 1)  # One choice may cover many visitors.
        exposures = np.array([per_step * exposure(ages[arms == arm], self.mean_wait) for arm in range(seen.n_arms)])
        purchases = seen.count * seen.mean
        self.times.append(self.seconds)
        self.arms.append(choose(purchases, exposures, self.rng))
        return self.arms[-1]
