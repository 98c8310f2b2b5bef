import socket
import sys

import pytest

from paceline.cluster.session import ray_session
from paceline.errors import PacelineError
from paceline.settings import Settings


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    hint = r'pip install "\.\[ray\]" in Paceline\'s folder'
    with pytest.raises(PacelineError, match=hint), ray_session(Settings(replicas=2)):
        pass


def test_an_address_where_nothing_listens_is_refused_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        message = f"cannot join the Ray cluster at {address}: Connection refused"
        with (
            pytest.raises(PacelineError, match=message),
            ray_session(Settings(ray_address=address)),
        ):
            pass
