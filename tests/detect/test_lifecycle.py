"""A parameter's way from live through a streak to a suspect, and the back-off."""

from lightning_gradguard.detect.lifecycle import Lifecycle, Stage
from lightning_gradguard.verdicts import LIVE, MISSING, ZERO


def looks(verdicts, patience=3):
    """The steps at which a parameter with these verdicts is due, if each look finds it idle."""
    lives, steps = Lifecycle(patience), []
    for step, verdict in enumerate(verdicts, 1):
        lives.count(["w"], {} if verdict == LIVE else {"w": verdict}, step)
        if lives.due(["w"]):
            steps.append(step)
            lives.back_off(["w"])
    return steps


def test_an_idle_parameter_is_due_after_twice_and_then_four_times_as_long():
    assert looks([MISSING] * 2000) == [3, 6, 12, 24, 48, 96, 384, 1536]


def test_a_parameter_that_has_recovered_must_outlast_twice_its_gap():
    assert looks([ZERO] * 2 + [LIVE] + [ZERO] * 5) == [8]


def test_a_new_verdict_brings_the_next_look_forward():
    assert looks([MISSING] * 200 + [ZERO] * 5)[-1] == 203


def test_a_gradient_ends_every_stage_and_only_a_streak_is_due():
    for stage in Stage:
        lives = Lifecycle(1)
        lives.count(["w"], {"w": ZERO}, 1)
        lives.move(["w"], stage)
        assert lives.due(["w"]) == (["w"] if stage is Stage.STREAK else [])
        lives.count(["w"], {}, 2)
        assert (lives["w"].stage, lives["w"].streak, lives["w"].was_live) == (Stage.LIVE, 0, True)


def test_queries_change_nothing_and_the_state_comes_back():
    lives, restored = Lifecycle(1), Lifecycle(1)
    lives.count(["a", "b"], {"a": ZERO}, 1)
    state = lives.state_dict()
    assert (lives["new"].streak, lives.due(["new", "a"]), lives.at(Stage.LIVE)) == (0, ["a"], ["b"])
    restored.load_state_dict(state)
    assert lives.state_dict() == restored.state_dict() == state
