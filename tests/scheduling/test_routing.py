from collections import Counter

from paceline.scheduling.routing import Memory, ranked


def test_with_nothing_cached_the_least_busy_goes_first():
    assert ranked({"a": 3, "b": 1, "c": 2}, dict.fromkeys("abc", 0), None) == ["b", "c", "a"]


def test_a_cache_is_worth_a_longer_queue_in_proportion_to_what_it_saves():
    assert ranked({"a": 0, "b": 1}, {"a": 0, "b": 48}, None)[0] == "b"
    assert ranked({"a": 0, "b": 2}, {"a": 0, "b": 48}, None)[0] == "a"


def test_a_start_that_all_have_does_not_hide_a_conversation():
    assert ranked({"a": 0, "b": 3}, {"a": 5000, "b": 5100}, None)[0] == "b"


def test_a_full_replica_goes_last_whatever_it_has():
    assert ranked({"a": 1, "b": 2}, {"a": 0, "b": 5000}, 2) == ["a", "b"]


def test_a_popular_text_spreads_and_then_evens_out():
    memories, loads, marks = {name: Memory(10) for name in "abc"}, Counter(), [("text", 5000)]
    chosen = ""
    for _ in range(30):
        saved = {name: memory.saved_tokens(marks) for name, memory in memories.items()}
        best = ranked({name: loads[name] for name in memories}, saved, None)[0]
        memories[best].add(marks)
        loads[best] += 1
        chosen += best
    assert chosen.startswith("aaaab")
    assert loads == {"a": 10, "b": 10, "c": 10}


def test_memory_forgets_the_end_of_the_oldest_prompt_first():
    memory, old = Memory(3), [("start", 10), ("end", 20)]
    memory.add(old)
    assert memory.saved_tokens([*old, ("more", 30)]) == 20
    memory.add([("new", 10), ("newer", 20)])
    assert memory.saved_tokens(old) == 10
