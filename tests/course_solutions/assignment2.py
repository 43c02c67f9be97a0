"""A model solution of assignment 2."""

import numpy as np

import prgym


class PR2(prgym.Agent):
    def act(self, observation):
        seen = prgym.Observation(observation)
        flips = self.flips(seen.count, seen.mean, seen.variance)
        return np.argmax(self.rng.beta(1 + flips * seen.mean, 1 + flips * (1 - seen.mean)))

    def flips(self, count, mean, variance):
        """How many coin flips each arm's outcomes are worth."""
        return count


class PR3(PR2):
    delta: float = 0.1

    def bound(self, count, variance):
        """The handout's v, for each arm."""
        bound = np.minimum(0.25, variance + np.sqrt(np.log(1 / self.delta) / (2 * np.maximum(count, 1))))
        return np.where(variance > 0, bound, 0.25)

    def flips(self, count, mean, variance):
        return count * np.maximum(1, mean * (1 - mean) / self.bound(count, variance))
