"""Weights that get a gradient and do not train. A stall is suspected from the set-up, and judged by the weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_gradguard.engine.readings import GradientReading
from lightning_gradguard.engine.symptoms.base import Detector, Parts
from lightning_gradguard.engine.symptoms.stall_signs import PATIENCE, Signs, Stall
from lightning_gradguard.findings import Cause, Finding
from lightning_gradguard.report import text
from lightning_gradguard.report.drafts import DraftFinding
from lightning_gradguard.weights import have_moved, is_measurable, sample

# The set-up is looked at after the second step, and then less and less often: from each of these calls, this often.
# A healthy model has no weight sampled.
_FIRST_LOOK, _EVERY = 2, {0: 8, 64: 24, 256: 48}
_NEVER = 2**62


@dataclass
class _Suspicion:
    """A tensor under suspicion, with a sample from the call at which that began."""

    tensor: Tensor
    sample: Tensor
    since: int


class Stalls(Detector):
    """Samples the weights that `Signs` points to, and reports those that have not moved some steps later."""

    subject = "stalled weights"

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._signs = Signs(parts)
        self._suspicions: dict[tuple[str, str], _Suspicion] = {}
        #: The tensors that have been judged, by kind and name.
        self._judged: dict[tuple[str, str], Tensor | None] = {}
        self.observes = self.options.on_stalled != "off"
        self.subject = self.subject if self.observes else ""

    def start(self) -> None:
        if self.observes and (library := self.host.can.flat_parameters):
            self.observes = False
            self.reporter.could_not_check(self.subject, f"{library} keeps its own flat parameters")
        self.progress.next_look = _next_look(self.progress.calls) if self.observes else _NEVER

    def observe(self, reading: GradientReading) -> None:
        self._signs.readings[id(reading.optimizer)] = reading
        if not reading.all_live or self.window.current.recorder is not None:
            self._signs.note_reading(reading, self.window.current)

    def after_step(self) -> None:
        if not self.observes:
            return
        self._contained(is_due=self.progress.calls >= self.progress.next_look)
        if self.progress.calls >= self.progress.next_look:
            self.progress.next_look = _next_look(self.progress.calls)
            suspects = any(each.since == self.progress.calls for each in self._suspicions.values())
            has_news, suspects_anew = self.host.ranks.highest([bool(self.outbox.drafts), suspects])
            if suspects_anew and self.progress.calls >= max(_EVERY):
                self.progress.next_look = self.progress.calls + PATIENCE
            if has_news:
                self.outbox.deliver()

    def finish(self, completed: bool) -> None:
        if self.observes:
            self._contained(is_due=completed, is_last=True)
            if self.progress.calls < _FIRST_LOOK + PATIENCE:
                self.reporter.could_not_check(self.subject, f"that takes {_FIRST_LOOK + PATIENCE} steps")

    def _contained(self, is_due: bool, is_last: bool = False) -> None:
        try:
            if self.window.steps and (recorder := self.window.current.recorder) is not None:
                self._signs.note_record(recorder.record(), self.window.current)
            if is_due and not self.state.poisoned:
                self._look(is_last)
        except Exception as error:
            self.reporter.could_not_check(self.subject, f"the check failed with {error!r}")

    def _look(self, is_last: bool) -> None:
        earlier, self._suspicions = self._suspicions, {}
        for stall in self._open_stalls():
            for name, tensor in stall.tensors.items():
                known = earlier.get((stall.kind, name))
                is_same = known is not None and known.tensor is tensor
                self._suspicions[stall.kind, name] = (
                    known if known and is_same else _Suspicion(tensor, sample(tensor), self.progress.calls)
                )
            patience = min(stall.patience, stall.patience_at_end) if is_last else stall.patience
            ripe = {
                name: each
                for name in stall.tensors
                if self.progress.calls - (each := self._suspicions[stall.kind, name]).since >= patience
            }
            if ripe or not stall.tensors:
                self._judge(stall, ripe)

    def _open_stalls(self) -> Iterator[Stall]:
        for stall in self._signs.stalls():
            names = self.reporter.reportable(stall.tensors)
            tensors = {
                name: tensor
                for name in names
                if is_measurable(tensor := stall.tensors[name]) and self._judged.get((stall.kind, name)) is not tensor
            }
            if tensors or (stall.made_in and (stall.kind, stall.made_in) not in self._judged):
                yield replace(stall, tensors=tensors)

    def _judge(self, stall: Stall, ripe: dict[str, _Suspicion]) -> None:
        moves = have_moved([each.sample for each in ripe.values()], [each.tensor for each in ripe.values()])
        moved = [name for name, move in zip(ripe, moves, strict=True) if move]
        moved = list(ripe) if stall.is_excused else moved
        still = [] if moved and stall.is_of_optimizer else [name for name in ripe if name not in moved]
        for name, each in ripe.items():
            del self._suspicions[stall.kind, name]
            # An optimizer that works now may stall later, whereas whatever moves the other weights goes on doing so.
            if name in still or not stall.may_recur:
                self._judged[stall.kind, name] = each.tensor
        if moved and stall.kind in ("not_in_optimizer", "unregistered"):
            self.state.trained_elsewhere += [name for name in moved if name not in self.state.trained_elsewhere]
            subject = text.subject(moved, list(self.index.by_name))
            self.reporter.could_not_check(subject, "trained by something else")
            self.reporter.say_once(
                f"something other than {self.host.terms.optimizers} trains {subject}, so those gradients go unchecked"
            )
        if stall.made_in:
            self._judged[stall.kind, stall.made_in] = None
        if still or stall.made_in:
            self._post(
                stall,
                still or [stall.made_in],
                max((self.progress.calls - each.since for each in ripe.values()), default=0),
            )

    def _post(self, stall: Stall, names: list[str], steps: int) -> None:
        cause = stall.cause or Cause(stall.kind, None, None, None, None, (), stall.evidence)
        finding = Finding("stalled", "warning", tuple(names), cause=cause, certainty="suspected")
        proof = (
            f"a sample of the weights has not changed in {steps} steps" if steps else "each step makes new random ones"
        )
        draft = DraftFinding(finding, proof, holder=names[0], fix=stall.fix, is_meant=stall.is_meant)
        self.outbox.post(self.reporter.placed(draft, None), self.options.on_stalled)


def _next_look(calls: int) -> int:
    every = _EVERY[max(start for start in _EVERY if start <= calls)]
    return ((calls - _FIRST_LOOK) // every + 1) * every + _FIRST_LOOK
