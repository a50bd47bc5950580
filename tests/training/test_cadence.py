import pytest

from gradlight.monitor.cadence import Cadence, CheckupSchedule

EARLY = [0, 1, 2, 3, 5, 7, 10, 14, 20, 28, 40]


def checkups(histogram_every, steps, first=0, length=1):
    """The last step of each update that is a check-up, when an update spans `length` steps."""
    cadence, schedule, found = Cadence(1000, histogram_every), CheckupSchedule(first, None, histogram_every), []
    for step in range(first, steps, length):
        plan, last = schedule.added_to(cadence.plan(step), step), step + length - 1
        cadence.end(plan, step, last, set())
        if plan.checkup:
            schedule.done(last)
            found.append(last)
    return found


@pytest.mark.parametrize(
    ("histogram_every", "later"),
    [(1, [49, 99, 149, 199]), (20, [56, 59, 119, 179]), (100, [56, 79, 99, 199]), (0, [56, 79, 111, 156])],
)
def test_checkups_come_with_histograms_unless_those_are_frequent(histogram_every, later):
    assert checkups(histogram_every, 200) == EARLY + later


def test_a_resumed_run_keeps_the_regular_checkups():
    assert checkups(10, 260, first=120) == sorted([120 + step for step in EARLY] + [149, 199, 249])


def test_an_update_of_several_steps_has_its_checkup_with_its_histograms():
    assert checkups(100, 400, length=2)[-4:] == [99, 199, 299, 399]
