import pytest

from paceline.jobs.results import ResultCounts
from paceline.jobs.time_left import Underway, seconds_left

START = ResultCounts()


def test_the_first_row_of_a_wave_gives_about_the_right_time():
    """300 rows of 100 tokens at 500 tokens a second, 64 at a time. The first ends after 10 s."""
    now = ResultCounts(completed=1, input_tokens=70, cached_tokens=20, output_tokens=50)
    assert seconds_left(300, START, now, Underway(64, 5000), 10) == pytest.approx(50)


def test_rows_that_fail_at_once_and_those_of_an_earlier_run_set_no_pace():
    before = ResultCounts(completed=100, output_tokens=9999)
    now = ResultCounts(completed=100, failed=50, output_tokens=9999)
    assert seconds_left(300, before, now, Underway(8, 0), 1) is None
    now.completed, now.output_tokens = 110, 9999 + 100
    assert seconds_left(300, before, now, Underway(0, 100), 10) == pytest.approx(140)


def test_with_the_open_rows_unseen_it_waits_for_more_to_end():
    assert seconds_left(300, START, ResultCounts(completed=1), None, 10) is None
    assert seconds_left(300, START, ResultCounts(completed=100), None, 10) == 20
