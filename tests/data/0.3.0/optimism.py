from prgym.course import points, require, require_close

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
    require_close(submission.get("bonus")(99), 0.1, "bonus(99)")


@points(3)
def check_play(submission):
    """it finds the better coin"""
    submission.require_own(submission.get("Optimist"))
    regret = submission.runs(submission.get("Optimist"), {"bernoulli": [0.3, 0.6]}, runs=20, horizon=1000)["regret"]
    require(regret.mean() < 40, f"Its regret was {regret.mean():.0f}; an even split's is 150.")
