from tensorsmith.measure.call_times import time_calls


def test_calls_to_warm_up_do_not_count():
    calls = []
    assert len(time_calls(lambda: calls.append(1), fewest=4, warm_up=3).results) == 4
    assert len(calls) == 7
