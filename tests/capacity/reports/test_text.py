import pytest

from paceline.capacity.reports.text import WIDTH, side_by_side, table


@pytest.mark.parametrize("terminal", [{"FORCE_COLOR": "1"}, {"TERM": "dumb", "COLUMNS": "20"}])
def test_a_cell_stays_the_text_that_it_was_on_any_terminal(monkeypatch, terminal):
    for name, value in terminal.items():
        monkeypatch.setenv(name, value)
    long = "word " * 40 + "end"
    assert table([["[red]a[/] :smile:", "\x1b[2J\n", long]]) == (
        f"[red]a[/] :smile:   \\x1b[2J\\n   {long}"
    )


def test_columns_line_up_around_wide_characters_and_padded_cells():
    rows = [["日本", "1 ~    "], [], ["abcde", "22 worse"]]
    assert table(rows).splitlines() == ["日本     1 ~", "", "abcde   22 worse"]


def test_many_columns_are_split_evenly_over_tables_that_fit():
    cells = [f"value {number:02}" for number in range(14)]
    tables = side_by_side([["Label", *cells]])
    assert tables == ["   ".join(["Label", *cells[at : at + 5]]) for at in (0, 5, 10)]
    assert max(map(len, tables)) <= WIDTH
