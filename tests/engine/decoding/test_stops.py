from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.engine.decoding.stops import StopScanner


def scan(pieces, stops):
    scanner, sent = StopScanner(stops), ""
    for piece in pieces:
        sent += scanner.push(piece)
        if scanner.found:
            return sent, True
    return sent + scanner.flush(), False


def cut_by_the_letter(text, stops):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, matches))], True
    return text, False


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.text("ab", max_size=4), max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_the_cut_is_the_same_however_the_text_is_split(pieces, stops):
    assert scan(pieces, stops) == cut_by_the_letter("".join(pieces), stops)


def test_only_what_could_start_a_stop_is_held_back():
    scanner = StopScanner(["ix, sev"])
    sent = [scanner.push(piece) for piece in (" five,", " six", ",", " so")]
    assert sent == [" five,", " s", "", "ix, so"]
