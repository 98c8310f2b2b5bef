"""The default policy: it takes latency targets, and works out the rest from the step cost."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import islice

from paceline.scheduling.batch import StepBuilder
from paceline.scheduling.cost import StepCost, Work
from paceline.scheduling.policies import Policy
from paceline.scheduling.queues import FairQueue
from paceline.scheduling.request import Sequence
from paceline.scheduling.targets import PLANNED_SHARE, SMALL_MIXED_STEP, Targets
from paceline.scheduling.triage import Triage

LATE_TURN = 8
"""Of this many steps with prompt work, at least one goes first to the prompts that are late."""

BACKGROUND_PATIENCE = 30
"""In first-token targets: how long interactive work may keep a background request unfinished."""

_GUEST_SHARE = 0.25  # of a step, for a user whom another's streams would leave no room
_SMALLEST_MIXED_STEP = Work().with_decodes(1, 1).with_chunk(0, 1)


class Deadline(Policy):
    """Fills each step in this order, for as long as the step may take:

    1. streams, every one;
    2. prompts that can still have their first token on time;
    3. prompts that cannot, user by user;
    4. background streams, then background prompts.
    """

    def __init__(self, targets: Targets, keep_gap: bool, keep_steps_short: bool) -> None:
        self._targets = targets
        self._gap_seconds = PLANNED_SHARE * targets.gap if keep_gap else math.inf
        self._quiet_seconds = targets.ttft / 2 if keep_steps_short else math.inf
        self._late = FairQueue()
        self._triage = Triage(targets.ttft, give_up=self._late.add)
        self._background = FairQueue()
        self._late_passed_over = 0  # steps in a row
        self._users: set[str | None] = set()  # the first two: with one, fairness has nothing to do
        self._watched: Sequence | None = None  # the background sequence that is next to be promoted
        self._watched_since = 0.0

    def enqueue(self, sequence: Sequence) -> None:
        if len(self._users) < 2:
            self._users.add(sequence.request.user)
        if sequence.background:
            self._background.add(sequence)
        elif sequence.output_tokens:
            self._late.add(sequence)
        else:
            self._triage.add(sequence)

    def dequeue(self, sequence: Sequence) -> None:
        if sequence.background:
            self._background.discard(sequence)
        else:
            self._triage.discard(sequence)
            self._late.discard(sequence)

    def victim(self, running: Iterable[Sequence]) -> Sequence:
        """Background work first; then the newest of the user who has most."""
        sequences = list(running)
        seats = Counter((s.background, s.request.user) for s in sequences)
        return max(
            sequences, key=lambda s: (s.background, seats[s.background, s.request.user], s.id)
        )

    def fill(self, batch: StepBuilder) -> None:
        running = batch.seats.running
        guest = self._seat_crowded_out(batch) if len(self._users) > 1 else None
        batch.add_streams([s for s in running if s.streaming and not s.background])
        seconds = math.inf
        if self._triage or self._late:
            seconds = self._add_interactive_prompts(batch, guest)
        if self._background or len(running) > len(batch.step.rows):
            self._add_background(batch, seconds)

    def _beside_streams(self, cost: StepCost) -> float:
        """How long a step may take when streams wait for it.

        If no prompt could ever join a stream within the gap, keeping to it would serve one request
        at a time and still miss it.
        """
        if cost.seconds(_SMALLEST_MIXED_STEP) > self._gap_seconds:
            return cost.seconds(SMALL_MIXED_STEP) / PLANNED_SHARE
        return self._gap_seconds

    def _add_interactive_prompts(self, batch: StepBuilder, guest: Sequence | None) -> float:
        """Returns how long the step may take without making any of its first tokens late."""

        def yielder() -> Sequence | None:
            return _newest(s for s in batch.seats.running if s.background)

        short_seconds = batch.next_step_seconds = self._beside_streams(batch.cost)
        seconds = short_seconds if batch.step.rows else self._quiet_seconds
        if guest and guest.blocks and batch.seconds > (1 - _GUEST_SHARE) * seconds:
            batch.add_prompt(guest, batch.seconds + _GUEST_SHARE * seconds)
        on_time = self._triage.order(batch, seconds) if self._triage else []
        # Work that is late already must not hold up, for long, a prompt that is on time.
        late_seconds = min(seconds, short_seconds) if on_time else seconds
        first_late = self._late.first()
        if first_late and (first_late.output_tokens or self._late_passed_over >= LATE_TURN - 1):
            batch.add_prompts(self._late, late_seconds, yielder)
        for sequence in on_time:
            if batch.is_full(seconds):
                break
            batch.add_prompt(sequence, seconds, yielder)
            if sequence in batch.chunks and batch.chunks[sequence].readout:
                # Its first token comes when the step ends, so what joins it must not make it late.
                seconds = min(seconds, PLANNED_SHARE * self._triage.seconds_left(sequence, batch))
        if self._late and not batch.is_full(late_seconds := min(seconds, late_seconds)):
            # Those that hold seats come first, since that is how seats come free.
            batch.add_prompts([s for s in batch.seated_prompts() if not s.background], late_seconds)
            batch.add_prompts(self._late, late_seconds, yielder)
        if first_late is None or first_late in batch.chunks:
            self._late_passed_over = 0
        elif batch.chunks:
            self._late_passed_over += 1
        return seconds

    def _add_background(self, batch: StepBuilder, seconds: float) -> None:
        alone = not batch.step.rows
        if batch.step.held_by is None:  # else interactive work was left out, and nothing is spare
            seconds = min(
                seconds, self._quiet_seconds if alone else self._beside_streams(batch.cost)
            )
            batch.add_streams([s for s in batch.streams() if s.background], seconds)
            batch.add_prompts([s for s in batch.seated_prompts() if s.background], seconds)
            batch.add_prompts(self._background, seconds)
        self._promote_if_starved(batch, alone)

    def _promote_if_starved(self, batch: StepBuilder, alone: bool) -> None:
        """Watch one background sequence at a time, and treat it as late once it has waited out
        its patience with interactive work in every step."""
        watched = self._watched
        if alone or not watched or watched.finish_reason or watched.request.outcome:
            seated = (sequence for sequence in batch.seats.running if sequence.background)
            self._watched = next(seated, None) or self._background.first()
            self._watched_since = batch.now
        elif batch.now - self._watched_since >= BACKGROUND_PATIENCE * self._targets.ttft:
            self._background.discard(watched)
            watched.background, self._watched = False, None
            if not watched.streaming:
                self._late.add(watched)

    def _seat_crowded_out(self, batch: StepBuilder) -> Sequence | None:
        """If one user holds most of the seats in use, find another user's prompt, and seat it at
        the first one's expense if need be."""
        prompts = [*self._triage, *islice(self._late, 2)]
        if not prompts:
            return None
        running = batch.seats.running
        seats = Counter(sequence.request.user for sequence in running if not sequence.background)
        if not seats:
            return None
        host = max(seats, key=seats.__getitem__)
        guest = next((s for s in prompts if seats[s.request.user] + 2 <= seats[host]), None)
        if guest is None or 2 * seats[host] <= seats.total():
            return None

        def yielder() -> Sequence | None:
            hosted = [s for s in running if s.request.user == host and not s.background]
            spare = hosted if len(hosted) >= seats[guest.request.user] + 2 else []
            return _newest(s for s in running if s.background) or _newest(spare)

        if not guest.blocks:
            batch.admit(guest, yielder)
        return guest


def _newest(sequences: Iterable[Sequence]) -> Sequence | None:
    return max(sequences, key=lambda sequence: sequence.id, default=None)
