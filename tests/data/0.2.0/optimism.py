from prgym.course import require

HANDOUT = """# Optimism
Give each arm a bonus of 1 / sqrt(count + 1), and show the arm whose mean plus bonus is highest.
"""

STARTER = """import prgym

def bonus(count):
    return 0.0  # TODO

class Optimist(prgym.Agent):
    def act(self, observation):
        seen = prgym.Observation(observation)
        return (seen.mean + bonus(seen.count)).argmax()
"""


def check_bonus(submission):
    """bonus shrinks with the count"""
    got = submission.get("bonus")(99)
    require(abs(got - 0.1) < 1e-9, f"bonus(99) gave {got}, and not 0.1.")


def check_play(submission):
    """it finds the better coin"""
    submission.require_own(submission.get("Optimist"))
    regret = submission.runs(submission.get("Optimist"), {"bernoulli": [0.3, 0.6]}, runs=50, horizon=1000)["regret"]
    require(regret.mean() < 40, f"Its regret was {regret.mean():.0f}; an even split's is 150.")
