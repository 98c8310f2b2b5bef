import sys

import pytest

from paceline.cluster.ray.session import ray_session
from paceline.errors import PacelineError
from paceline.settings import Settings


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    hint = r'pip install "\.\[ray\]" in Paceline\'s folder'
    with pytest.raises(PacelineError, match=hint), ray_session(Settings(replicas=2)):
        pass
