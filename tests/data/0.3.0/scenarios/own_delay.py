"""A delay of your own. Copy the file, edit it, and run it:

prgym run --scenario rare --delay envs/own_delay.py:NightlyReview:checked=0.3 --agent pr3 --agent auto --stop anytime
"""

import prgym

DAY = 86_400


class NightlyReview(prgym.CompiledDelay):
    """A share of purchases is checked for fraud, and known only at the next midnight. All else is known at once."""

    unit = "seconds"
    longest = DAY  # It reads the reward, so a stopping rule must know how long to wait for a fair sample.
    checked: float = 0.5

    def lag(self, visit):
        if visit.reward > 0 and self.rng.random() < self.checked:
            return DAY - visit.seconds % DAY
        return 0
