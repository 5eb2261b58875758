from hypothesis import given, settings
from hypothesis import strategies as st

from monokernel.runtime.stops import StopFilter


def test_the_start_of_a_stop_string_is_never_streamed():
    stops = StopFilter(["END"])
    assert [stops.push(piece) for piece in ("ok", " EN", "D!")] == ["ok", " ", ""]
    assert stops.found


def test_a_false_start_is_released():
    stops = StopFilter(["END"])
    assert [stops.push(piece) for piece in ("EN", "ERGY E")] == ["", "ENERGY "]
    assert stops.flush() == "E"
    assert not stops.found


@settings(max_examples=300)
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1))
def test_the_text_is_cut_as_if_read_a_character_at_a_time(pieces, strings):
    whole = expected = "".join(pieces)
    for end in range(len(whole) + 1):
        if lengths := [len(string) for string in strings if whole[:end].endswith(string)]:
            expected = whole[: end - max(lengths)]
            break
    stops, streamed = StopFilter(strings), ""
    for piece in pieces:
        streamed += stops.push(piece)
        if stops.found:
            break
    assert streamed + stops.flush() == expected
    assert bool(stops.found) == (expected != whole)
