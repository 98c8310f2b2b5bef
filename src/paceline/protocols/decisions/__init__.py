"""Questions about a text, in the wire format of jev's `POST /v1/systemone`.

request = DecisionRequest.parse(body)                       # needs no model
decision = Decision(request, engine, request_id, received)
decision.take_prior(completion)                             # of `decision.prior()`, if any
reply = decision.reply(completion)                          # of `decision.submission`
status, refusal = errors.describe(error)                    # if any of those raised
"""

from paceline.protocols.decisions.decision import Decision
from paceline.protocols.decisions.requests import DecisionRequest

__all__ = ["Decision", "DecisionRequest"]
