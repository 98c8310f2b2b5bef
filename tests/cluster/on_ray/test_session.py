import socket

import pytest

from paceline.cluster.ray.session import ray_session
from paceline.errors import PacelineError
from paceline.settings import Settings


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
