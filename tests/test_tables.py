from labkit import _tables


def test_text_aligns_words_left_and_numbers_right():
    table = _tables.as_text(["name", "bytes"], [("x", 1_024_000), ("longer", 2)], left=1)
    assert table.splitlines() == ["name        bytes", "x       1,024,000", "longer          2"]
    assert _tables.as_text(["a", "bb"], [(1, 2)]) == "a  bb\n1  2"


def test_a_cell_stays_text_in_its_own_cell():
    rows = [("<b>|{0}\x1b[2J\n",)]
    assert _tables.as_text(["a"], rows) == "a\n<b>|{0}?[2J?"
    assert _tables.as_markdown(["a"], [("x|y",)]) == "| a |\n|:--|\n| x\\|y |"
    assert "&lt;b&gt;|{0}" in _tables.as_html(["a"], rows)
