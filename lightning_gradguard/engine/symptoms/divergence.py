"""A loss and a gradient that grow without end, because the updates overshoot."""

import math

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_gradguard.detect.growth import Growth
from lightning_gradguard.engine.host import key_of
from lightning_gradguard.engine.readings import GradientReading
from lightning_gradguard.engine.symptoms.base import Detector, Parts
from lightning_gradguard.findings import Cause, Finding, Symptom
from lightning_gradguard.report import optimizers
from lightning_gradguard.report.drafts import DraftFinding
from lightning_gradguard.weights import distance, is_measurable, sample

# An update that overshoots moves the weights by a good part of their size. A loss that is made to
# rise leaves them small.
_OVERSHOOT = 0.2
# The most parameters that are sampled to see that.
_SAMPLED_PARAMETERS = 64


class Divergence(Detector):
    """Follows the loss on every step. It looks at the weights only while that is far above where it began."""

    subject = "divergence"

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._growths: dict[int, Growth] = {}
        self._readings: dict[int, GradientReading] = {}
        self._samples: dict[int, Tensor] = {}
        self.observes = self.options.on_divergence != "off"
        self.subject = self.subject if self.observes else ""

    def start(self) -> None:
        if self.observes and self.host.can.manual_optimization and self.host.scaler is not None:
            self.observes = False
            self.reporter.could_not_check(
                self.subject, "under manual optimization the loss is seen only once it is scaled"
            )
        if not self.host.position.step:
            self.state.growths.clear()

    def quiet_up_to(self, optimizer: Optimizer) -> float:
        growth = self._growths.get(id(optimizer))
        return -math.inf if growth is None else growth.quiet_up_to

    def observe(self, reading: GradientReading) -> None:
        if reading.loss is None or reading.loss <= self.quiet_up_to(reading.optimizer):
            return
        norm, optimizer = math.hypot(*reading.norms), reading.optimizer
        if isinstance(optimizer, LBFGS):
            self.reporter.could_not_check(self.subject, "LBFGS tries points that are far off on purpose")
            return
        if not math.isfinite(reading.loss + norm):
            return
        growth = self._growths[id(optimizer)] = self.state.growths.setdefault(key_of(self.host, optimizer), Growth())
        if not growth.streak:
            growth.began = self.host.position.step - 1
        growth.add(self.host.position.step, reading.loss, norm)
        if growth.is_sustained and self._overshoots(reading) and not self.state.log.has_kind("divergence"):
            self.outbox.post(self._draft("divergence", reading, growth), self.options.on_divergence)
        self._readings[id(optimizer)] = reading
        if growth.watched and (sampled := _sampled(reading)):
            self._samples[id(optimizer)] = _sample_of(sampled)
        else:
            self._samples.pop(id(optimizer), None)

    def explain_overflow(self, symptom: Symptom) -> DraftFinding | None:
        """The finding for a step that is not finite, if it is where such growth has led."""
        for key, growth in self._growths.items():
            reading = self._readings[key]
            if growth.led_to_overflow and (self.state.log.has_kind("divergence") or self._overshoots(reading)):
                return self._draft(symptom, reading, growth)
        return None

    def _overshoots(self, reading: GradientReading) -> bool:
        before = self._samples.get(id(reading.optimizer))
        return before is not None and distance(before, _sample_of(_sampled(reading))).item() >= _OVERSHOOT

    def _draft(self, symptom: Symptom, reading: GradientReading, growth: Growth) -> DraftFinding:
        optimizer: Optimizer = reading.optimizer
        evidence = (
            f"since step {max(growth.began, 0)} the loss has grown to {growth.last:.3g}, from {growth.start_loss:.3g} "
            f"when the run began, and the gradient norm to {growth.norm:.3g}, from {growth.start_norm:.3g}"
        )
        cause = Cause("divergence", None, None, None, None, (), evidence)
        finding = Finding(symptom, "warning", tuple(reading.trained()), cause=cause, certainty="suspected")
        proof = f"the updates of {optimizers.name_of(optimizer)} overshoot, at {optimizers.rate_of(optimizer)}"
        fix = optimizers.against_divergence(
            optimizer, self.host.terms, self.host.clips_gradients(), self.host.schedule_of(optimizer) is not None
        )
        return self.reporter.placed(DraftFinding(finding, proof, fix=fix), self.window.current)


def _sample_of(tensors: list[Tensor]) -> Tensor:
    return torch.cat([sample(tensor).float().to(tensors[0].device) for tensor in tensors])


def _sampled(reading: GradientReading) -> list[Tensor]:
    trained = [tensor for tensor in reading.parameters if tensor.requires_grad and is_measurable(tensor)]
    return trained[:: -(-len(trained) // _SAMPLED_PARAMETERS) or 1]
