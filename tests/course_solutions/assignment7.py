"""A model solution of assignment 7."""

from collections import defaultdict

import numpy as np

import prgym


class LinUCB(prgym.Agent):
    contextual = True
    width: float = 1.0

    def reset(self, seed=None):
        size = 1 + self.n_features
        self.A = defaultdict(lambda: np.eye(size))  # By arm, as is b.
        self.b = defaultdict(lambda: np.zeros(size))

    def hear(self, outcome):
        """Called for each outcome as it arrives. It has an arm, a reward, and the context of its own visitor."""
        x = np.append(1, outcome.context)
        self.A[outcome.arm] += np.outer(x, x)
        self.b[outcome.arm] += outcome.reward * x

    def score(self, arm, context):
        x = np.append(1, context)
        solved = np.linalg.solve(self.A[arm], x)
        return solved @ self.b[arm] + self.width * np.sqrt(solved @ x)

    def act(self, observation):
        seen = prgym.Observation(observation)
        return np.argmax([self.score(arm, seen.context) for arm in range(seen.n_arms)])
