"""Where each application's replicas can be reached, as this process last heard from Ray."""

from dataclasses import dataclass, field

SECRET_HEADER = "x-paceline-secret"
TICKET_HEADER = "x-paceline-ticket"


@dataclass(frozen=True, slots=True)
class Address:
    name: str  # Ray's id of the replica
    url: str
    secret: str = field(repr=False)  # it travels only through Ray, so only a front can have it


# The router writes, on Ray's thread, and the front reads. Each entry is replaced, never changed.
_rosters: dict[str, dict[str, Address]] = {}


def publish(application: str, addresses: list[Address]) -> None:
    _rosters[application] = {each.name: each for each in sorted(addresses, key=lambda a: a.name)}


def roster(application: str) -> dict[str, Address]:
    return _rosters.get(application, {})
