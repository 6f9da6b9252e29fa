"""Whole training runs with a known answer; see `cases/README.md`."""

import importlib.util
import math
import os
import re
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from training import QUIET, assert_same, is_finite, warnings_in

from lightning_gradguard import GradGuard, GradientError
from lightning_gradguard.compat import lacks_derivative

pytestmark = pytest.mark.filterwarnings("ignore")
PATHS = sorted((Path(__file__).parent / "cases").glob("*/*.py"))
# "cuda", "mps", or "strict" for the stand-in of `scripts/strict_device.py`.
ACCELERATOR = os.environ.get("CASES_ON", "cpu")
# Its codes are digits of one packed index, and no surrogate of `%` takes them apart again.
NO_SOUND_REPAIR = "fsq_codes_from_indices"
# A replay proves a cut or a NaN gradient by changing one operation. These faults lie in the update, and have none.
OF_THE_UPDATE = ("divergence", "nonfinite_update")
# Hidden cuts that are read from the record, and that no replay confirms.
ONLY_SUSPECTED = ("side_loss_kept_inside_reentrant_checkpoint",)
if ACCELERATOR == "strict":
    # torch cannot run `torch.tensor` on tensors of a backend in Python while a dispatch mode is active.
    ONLY_SUSPECTED += ("layer_penalties_packed_into_new_tensor",)


def cases(pattern):
    chosen = [path for path in PATHS if re.search(pattern, path.read_text(), re.MULTILINE)]
    marks = {path: [pytest.mark.libraries] if path.parent.name == "libraries" else [] for path in chosen}
    return pytest.mark.parametrize("case", [pytest.param(p, id=p.stem, marks=marks[p]) for p in chosen], indirect=True)


@pytest.fixture
def case(request):
    path = request.param
    for library in re.findall(r'"(\w+)"', "".join(re.findall(r"^REQUIRES = .*", path.read_text(), re.MULTILINE))):
        pytest.importorskip(library)
    spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def placement():
    if ACCELERATOR != "strict":
        return {"accelerator": ACCELERATOR, "devices": 1}
    return importlib.import_module("scripts.strict_device").trainer_options()


class Training(L.Callback):
    def __init__(self, case, *callbacks, fixed=False, steps=None):
        L.seed_everything(0, verbose=False)
        self.model, loader = case.build(fixed) if case.SYMPTOM else case.build()
        self.losses, self.error, self.may_crash = [], None, case.SYMPTOM == "missing"
        self.raises = getattr(case, "RAISES", None)
        options = QUIET | {"max_steps": steps or getattr(case, "STEPS", 40), "max_epochs": -1} | placement()
        try:
            L.Trainer(callbacks=[*callbacks, self], **options | getattr(case, "TRAINER", {})).fit(self.model, loader)
        except Exception as error:
            self.error = error
        is_odd = (
            self.error and not lacks_derivative(self.error) and type(self.error) not in (self.raises, GradientError)
        )
        if ACCELERATOR != "cpu" and is_odd:
            # Many cases were written for the CPU alone. The run without a guard skips the test if it fails too.
            if not callbacks:
                pytest.skip(f"without a guard it fails on {ACCELERATOR}: {self.error!r:.100}")
            Training(case, fixed=fixed, steps=steps)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if outputs and "loss" in outputs:
            self.losses.append(float(outputs["loss"]))

    @property
    def final_loss(self):
        return torch.tensor(self.losses[-len(self.losses) // 10 :]).mean()

    def assert_same_as(self, other):
        runs = [
            [torch.tensor(run.losses), *(t.cpu() for t in run.model.state_dict().values() if torch.is_tensor(t))]
            for run in (self, other)
        ]
        assert_same(*runs)
        assert repr(self.error) == repr(other.error)
        # Two runs that crash at once are the same too, so only a fault that is known to crash may.
        if self.raises:
            assert type(self.error) is self.raises, self.error
        else:
            assert self.error is None or (self.may_crash and lacks_derivative(self.error)), self.error


def must_be_confirmed(case, finding):
    if finding.symptom == "partial":
        return Path(case.__file__).stem not in ONLY_SUSPECTED
    return finding.symptom in ("zero", "missing", "nonfinite") and finding.cause.kind not in OF_THE_UPDATE


@cases("^SYMPTOM = None")
def test_a_healthy_model_is_quiet_and_untouched_by_any_policy(case):
    guard = GradGuard(on_dead="straight_through", on_partial="straight_through", on_nonfinite="safe_backward")
    run = Training(case, guard)
    run.assert_same_as(Training(case))
    assert (run.error, warnings_in(guard)) == (None, [])


@cases('^SYMPTOM = "')
def test_a_fault_is_traced_to_its_line_without_changing_the_run(case):
    guard = GradGuard()
    bare = Training(case)
    Training(case, guard).assert_same_as(bare)
    if case.SYMPTOM == "nonfinite" and is_finite(bare.model):
        pytest.skip("the fault does not occur with this torch")
    findings = guard.findings if case.KINDS == ("unused",) else warnings_in(guard)
    assert findings
    named = [name for finding in findings for name in finding.parameters]
    assert all(any(name.startswith(prefix) for name in named) for prefix in getattr(case, "AFFECTED", ("",)))
    marked = [n for n, text in enumerate(Path(case.__file__).read_text().splitlines(), 1) if text.endswith("# cause")]
    # A stall lies in the set-up, and its finding names weights rather than a line.
    marked = [] if case.SYMPTOM == "stalled" else marked
    for finding in findings:
        assert finding.cause.kind in case.KINDS
        assert not marked or (finding.cause.file == case.__file__ and finding.cause.line in marked)
        if finding.severity == "warning" and must_be_confirmed(case, finding):
            assert finding.certainty == "confirmed"
    if case.SYMPTOM == "partial":
        # Where only rounding noise hides the cut, the gradient counts as zero.
        assert {finding.symptom for finding in findings} <= {"partial", "zero"}
    if case.SYMPTOM in ("stalled", "divergence", "nonfinite_loss"):
        assert case.SYMPTOM in {finding.symptom for finding in findings}
    quoted = [Path(case.__file__).name, *(frame.source for each in findings for frame in each.cause.stack)]
    lines = [line for each in findings for line in each.message.splitlines()]
    own_words = "\n".join(line for line in lines if not any(text in line for text in quoted if text))
    assert [word for word in getattr(case, "SAYS", ()) if word not in own_words] == []
    assert [word for word in getattr(case, "NEVER_SAYS", ()) if word in own_words] == []
    if case.SYMPTOM == "divergence":
        overflow = next((step for step, loss in enumerate(bare.losses) if not math.isfinite(loss)), len(bare.losses))
        assert findings[0].step < overflow


@cases('^SYMPTOM = "')
def test_the_corrected_code_is_quiet(case):
    guard = GradGuard()
    assert (Training(case, guard, fixed=True).error, warnings_in(guard)) == (None, [])


@cases('^REPAIR = "straight_through"')
def test_straight_through_gains_most_of_what_the_manual_fix_does(case):
    guard = GradGuard(**{"on_partial" if case.SYMPTOM == "partial" else "on_dead": "straight_through"})
    run, by_hand, broken = (
        Training(case, *args, fixed=fixed, steps=300) for args, fixed in (([guard], 0), ([], 1), ([], 0))
    )
    assert run.error is None
    if NO_SOUND_REPAIR in case.__name__:
        assert "not repaired" in warnings_in(guard)[0].message
        return
    start = by_hand.losses[0] if broken.error else broken.final_loss
    assert (start - run.final_loss) / (start - by_hand.final_loss) >= 0.8


@cases('^SYMPTOM = "nonfinite"\nKINDS = \\("(?!nonfinite_parameter|nonfinite_update)')
def test_skipping_keeps_weights_and_buffers_finite(case):
    run = Training(case, GradGuard(on_nonfinite="skip"))
    assert is_finite(run.model)
    assert isinstance(run.error, GradientError | None)


@cases('^REPAIR = "safe_backward"')
def test_safe_backward_follows_the_manual_fix(case):
    run = Training(case, GradGuard(on_nonfinite="safe_backward"))
    assert run.losses == pytest.approx(Training(case, fixed=True).losses, rel=1e-3, abs=1e-5)
