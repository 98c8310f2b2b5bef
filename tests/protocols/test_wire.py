from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.protocols.wire import to_json, to_json_in_slices

DOCUMENTS = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(DOCUMENTS, st.integers(0, 5))
def test_slices_add_up_to_the_same_json(document, depth):
    assert to_json_in_slices(document, depth) == to_json(document)


def test_an_iterator_is_written_as_a_list():
    for length in (0, 1, 16, 17, 100):
        assert to_json_in_slices(iter(range(length)), 1) == to_json([*range(length)])
