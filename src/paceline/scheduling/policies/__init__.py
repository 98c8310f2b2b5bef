"""Who is offered a step, and in what order. The default policy is `deadline`."""

from paceline.scheduling.policies.classic import Continuous, Policy, Static, WaitingRatio
from paceline.scheduling.policies.deadline import Deadline

POLICIES: dict[str, type[Policy]] = {
    "deadline": Deadline,
    "continuous": Continuous,
    "waiting-ratio": WaitingRatio,
    "static": Static,
}
