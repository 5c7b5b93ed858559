from gdbench.formatting import format_count, format_duration, format_list


def test_durations_use_the_largest_fitting_unit():
    durations = [format_duration(seconds) for seconds in (1234.5, 0.99996, 0.0123, 4.56e-5)]
    assert durations == ["1,234 s", "1 s", "12.3 ms", "45.6 µs"]


def test_counts_pluralize_the_noun():
    counts = [format_count(1, "pass"), format_count(2.5, "pass"), format_count(4100, "update")]
    assert counts == ["1 pass", "2.5 passes", "4,100 updates"]


def test_long_lists_are_truncated():
    lists = [format_list(names) for names in ("a", "abc", "abcdefg")]
    assert lists == ["a", "a, b and c", "a, b, c, d and 3 others"]
