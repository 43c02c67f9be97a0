"""Assignment 2: from Thompson sampling to PR3.

Read:      assignment2.md, the handout beside this file
Run it:    python assignment2.py
Check it:  prgym course check 2 assignment2.py
"""

import numpy as np

import prgym


class PR2(prgym.Agent):
    def act(self, observation):
        seen = prgym.Observation(observation)
        flips = self.flips(seen.count, seen.mean, seen.variance)
        # TODO: draw once from each arm's Beta belief with self.rng.beta, and return the arm with the largest draw.
        return np.argmin(flips)

    def flips(self, count, mean, variance):
        """How many coin flips each arm's outcomes are worth."""
        return count


class PR3(PR2):
    delta: float = 0.1

    def bound(self, count, variance):
        """The handout's v, for each arm."""
        return np.full(len(count), 0.25)  # TODO: mind the arms with no outcome, and those with no variance yet.

    def flips(self, count, mean, variance):
        return count  # TODO: w times as many, with v from self.bound.


if __name__ == "__main__":
    print(prgym.evaluate(["ts", PR2, PR3], "paper-1", runs=20, horizon=5000), end="\n\n")
    print(prgym.evaluate(["ts", "pr2", "pr3"], "paper-1", runs=1000, horizon=5000), end="\n\n")
    coins = {"name": "coins", "bernoulli": [0.568, 0.550]}  # The same means, but rewards of 0 or 1.
    print(prgym.evaluate(["ts", "pr2", "pr3"], coins, runs=1000, horizon=5000))
