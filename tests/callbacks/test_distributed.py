"""Two real processes under each strategy. `scripts/two_ranks.py` has the scenarios."""

import importlib.util
import json
import math

import pytest
import torch
from processes import SCRIPTS, python

pytestmark = pytest.mark.slow
DDP = ["ddp", "ddp_find_unused_parameters_true"]
TRACING = [*DDP, "fsdp2"]
ALL = [*TRACING, "fsdp1"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For a strategy, its folder and what each rank saw. Each strategy is launched once."""
    done = {}

    def of(strategy):
        if strategy == "fsdp2" and not hasattr(torch.cpu.Stream, "record_event"):
            pytest.skip("this torch cannot run FSDP2 on the CPU")
        if strategy not in done:
            folder = tmp_path_factory.mktemp(strategy)
            done[strategy] = None
            python(SCRIPTS / "two_ranks.py", strategy, folder, cwd=folder)
            done[strategy] = folder, [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
        return done[strategy]

    return of


def agreed(runs, strategy, scenario, weights=True):
    """Rank 0's result, after checking that rank 1 has the same findings and took the same action in silence."""
    first, second = (rank[scenario] for rank in runs(strategy)[1])
    keys = ("findings", "steps") if strategy == "fsdp1" or not weights else ("findings", "steps", "weights")
    assert json.dumps([first[key] for key in keys]) == json.dumps([second[key] for key in keys])
    warnings = [finding["message"] for finding in first["findings"] if finding["severity"] == "warning"]
    assert all((first["said"] + second["said"]).count(message) == 1 for message in warnings)
    return first


def summary(result, *keys):
    return [tuple(finding[key] for key in keys) for finding in result["findings"]]


def is_finite(result):
    return all(math.isfinite(number) for weights in result["weights"].values() for number in weights)


@pytest.mark.parametrize("strategy", ALL)
def test_a_healthy_run_is_quiet_bit_identical_and_votes_once_a_step(runs, strategy):
    result, bare = agreed(runs, strategy, "healthy"), agreed(runs, strategy, "bare")
    assert (result["findings"], result["error"], result["weights"]) == ([], None, bare["weights"])
    assert [message[:16] for message in result["said"]] == (["GradGuard: FSDP1"] if strategy == "fsdp1" else [])
    assert runs(strategy)[1][0]["collectives"] == 1


@pytest.mark.parametrize("strategy", TRACING)
def test_a_dead_gradient_is_confirmed_and_written_once(runs, strategy):
    result = agreed(runs, strategy, "dead")
    assert summary(result, "kind", "certainty", "parameters") == [
        ("discretization", "confirmed", ["first.weight", "first.bias"])
    ]
    assert (result["weights"], result["error"]) == (agreed(runs, strategy, "dead_bare")["weights"], None)
    assert len((runs(strategy)[0] / "dead/version_0/gradguard.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize("scenario", ["straight_through", "warmup", "missing", "no_graph"])
@pytest.mark.parametrize("strategy", TRACING)
def test_every_rank_makes_the_same_repair(runs, strategy, scenario):
    result, unrepaired = agreed(runs, strategy, scenario), agreed(runs, strategy, "dead_bare")
    assert (summary(result, "action"), result["error"]) == (
        [("warmup" if scenario == "warmup" else "straight_through",)],
        None,
    )
    assert result["weights"]["first.weight"] != unrepaired["weights"]["first.weight"]


@pytest.mark.parametrize("strategy", TRACING)
def test_the_rank_that_made_the_nan_is_named(runs, strategy):
    result = agreed(runs, strategy, "nan")
    assert summary(result, "kind", "certainty", "rank", "step") == [("masked_nonfinite", "confirmed", 1, 2)]


@pytest.mark.parametrize("scenario", ["skip", "collective", "failing_tracer"])
@pytest.mark.parametrize("strategy", ALL)
def test_every_rank_skips_even_when_the_trace_fails(runs, strategy, scenario):
    result = agreed(runs, strategy, scenario)
    assert (summary(result, "action"), result["steps"], is_finite(result)) == ([("skip",)], 8, True)
    kinds = {"skip": "nonfinite_input", "collective": "masked_nonfinite" if strategy in TRACING else None}
    assert summary(result, "kind") == [(kinds.get(scenario),)]


@pytest.mark.parametrize(
    ("scenario", "action", "steps"),
    [
        ("one_rank_stops", "stop", 5),
        ("one_rank_repairs", "straight_through", 8),
        ("one_rank_has_no_graph", "straight_through", 8),
    ],
)
def test_what_one_rank_alone_meets_is_decided_by_all(runs, scenario, action, steps):
    result = agreed(runs, "ddp", scenario)
    assert (summary(result, "action", "rank"), result["steps"], result["error"]) == ([(action, 1)], steps, None)


@pytest.mark.parametrize("strategy", TRACING)
def test_the_redone_step_is_averaged_over_the_ranks(runs, strategy):
    result, by_hand = agreed(runs, strategy, "safe_backward"), agreed(runs, strategy, "by_hand")
    assert summary(result, "action") == [("safe_backward",)]
    assert result["weights"] == {name: pytest.approx(weights, abs=1e-6) for name, weights in by_hand["weights"].items()}


@pytest.mark.parametrize("strategy", TRACING)
def test_every_rank_stops_and_raises_together(runs, strategy):
    assert agreed(runs, strategy, "stop")["steps"] == 4
    assert is_finite(agreed(runs, strategy, "raise"))
    assert all(rank["raise"]["error"].startswith("GradientError") for rank in runs(strategy)[1])


def test_under_plain_ddp_every_rank_repairs_a_hidden_cut(runs):
    result, unrepaired = agreed(runs, "ddp", "partial_repair"), agreed(runs, "ddp", "partial")
    assert summary(unrepaired, "symptom", "certainty", "action") == [("partial", "confirmed", None)]
    assert (summary(result, "symptom", "action"), result["error"]) == ([("partial", "straight_through")], None)
    assert result["weights"]["first.weight"] != unrepaired["weights"]["first.weight"]


def test_under_plain_ddp_every_rank_stops_for_a_stall(runs):
    result = agreed(runs, "ddp", "stall")
    assert summary(result, "kind", "parameters", "action") == [
        ("not_in_optimizer", ["head.weight", "head.bias"], "stop")
    ]
    assert (result["steps"] <= 36, result["error"]) == (True, None)


def test_under_plain_ddp_a_nan_loss_on_one_rank_is_known_to_all(runs):
    result = agreed(runs, "ddp", "one_rank_has_nan_loss")
    assert summary(result, "symptom", "kind", "rank", "action") == [("nonfinite_loss", "invalid_operation", 1, None)]
    assert (result["steps"], result["error"], is_finite(result)) == (8, None, True)


def test_plain_ddp_has_its_unused_parameters_named_before_its_own_error(runs):
    result = agreed(runs, "ddp", "unused", weights=False)
    assert summary(result, "kind", "severity", "parameters") == [("unused", "warning", ["spare.weight", "spare.bias"])]
    assert "parameters that were not used" in result["error"]


@pytest.mark.parametrize("optimization", ["automatic", "manual"])
def test_a_rank_that_alone_misses_a_gradient_names_it_and_begins_no_collective(optimization, tmp_path):
    python(SCRIPTS / "one_rank_leaves_out.py", optimization, cwd=tmp_path)
    assert json.loads((tmp_path / "found.json").read_text()) == [["unused", ["head.weight", "head.bias"]]]


def test_with_find_unused_parameters_they_are_only_a_note(runs):
    result = agreed(runs, DDP[1], "unused")
    assert (summary(result, "kind", "severity"), result["error"]) == ([("unused", "note")], None)


def test_fsdp1_raises_no_alarm_that_it_cannot_back(runs):
    assert summary(agreed(runs, "fsdp1", "dead"), "severity", "parameters") == [
        ("note", ["first.weight", "first.bias"])
    ]


@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp1"])
def test_sharded_norms_equal_whole_ones(runs, strategy):
    def norms(name):
        header, *rows = (runs(name)[0] / "healthy/version_0/metrics.csv").read_text().splitlines()
        column = header.split(",").index("gradguard/norm")
        return [float(row.split(",")[column]) for row in rows if row.split(",")[column]]

    assert norms(strategy) == pytest.approx(norms("ddp"), rel=1e-4)
    assert len(norms(strategy)) == 2


@pytest.mark.parametrize("strategy", ["deepspeed2", "deepspeed3"])
def test_deepspeed_is_read_through_its_own_interface(runs, strategy):
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    results = runs(strategy)[1][0]
    assert (results["healthy"]["findings"], results["healthy"]["weights"]) == ([], results["bare"]["weights"])
    assert summary(results["dead"], "severity", "parameters") == [("note", ["first.weight", "first.bias"])]
    assert summary(results["skip"], "kind", "action") == [("nonfinite_input", None)]
    assert results["raise"]["error"].startswith("GradientError")


def test_ranks_that_step_different_optimizers_train_repair_and_skip_together(runs):
    ranks = runs("ddp")[1]
    for rank in ranks:
        assert (rank["own_optimizer"]["findings"], rank["own_optimizer"]["error"]) == ([], None)
        assert rank["own_optimizer"]["weights"] == rank["own_optimizer_bare"]["weights"]
        assert summary(rank["own_optimizer_dead"], "kind", "action") == [("discretization", "straight_through")]
        assert summary(rank["own_optimizer_nan"], "kind", "action", "rank") == [("nonfinite_input", "skip", 1)]
        assert is_finite(rank["own_optimizer_nan"])
    for scenario in ("own_optimizer_dead", "own_optimizer_nan"):
        assert ranks[0][scenario]["weights"] == ranks[1][scenario]["weights"]


def test_gradient_health_adds_up_over_ranks(runs):
    assert [rank["shares"] for rank in runs("ddp")[1]] == [{"zero": 0, "missing": 0.25, "nonfinite": 0.25}] * 2


def test_findings_reach_the_main_process_after_ddp_spawn(runs):
    [main] = runs("ddp_spawn")[1]
    assert summary(main["straight_through"], "kind", "action") == [("discretization", "straight_through")]
    assert summary(main["skip"], "kind", "action", "rank") == [("nonfinite_input", "skip", 1)]
    assert summary(main["nan"], "kind", "rank") == [("masked_nonfinite", 1)]
    assert is_finite(main["skip"])


def test_a_replay_under_fsdp2_computes_in_the_dtype_of_its_policy(runs):
    result = agreed(runs, "fsdp2", "half")
    assert summary(result, "kind", "action") == [("invalid_operation", "skip")]
    assert "`exp`" in result["findings"][0]["message"]
