"""Reads one optimizer's gradients, and has the one vote of an optimizer step."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from lightning_gradguard.checks.base.view import Gradients
from lightning_gradguard.engine.host import ALONE, Host, Ranks, key_of
from lightning_gradguard.engine.parameters import ParameterIndex
from lightning_gradguard.report.console import say
from lightning_gradguard.verdicts import LIVE, Reading

#: The verdict of a rank that cannot read its gradients, which loses to any verdict of another.
UNREADABLE = -1


class GradientReader:
    """Takes the readings of one fit."""

    def __init__(self, host: Host, index: ParameterIndex) -> None:
        self._host, self._index = host, index
        self._has_failed = False

    def is_sharded(self, optimizer: Optimizer) -> bool:
        """Whether each rank has only a part of its gradients. Those of replicas are the same on all."""
        is_split = self._host.can.sharded or self._host.can.flat_parameters is not None
        return is_split and any(name in self._index.by_name for name in self._index.held_by(optimizer).names)

    def ranks_stepping(self, optimizer: Optimizer) -> Ranks:
        """The ranks that are sure to take this step together. Under manual optimization, each may step its own."""
        return self._host.ranks if not self._host.can.manual_optimization or self.is_sharded(optimizer) else ALONE

    def read(self, optimizer: Optimizer, losses: Sequence[Tensor] = ()) -> Gradients | None:
        """This rank's verdicts. None, on every rank, while the gradients are not complete."""
        _, names, parameters = self._index.held_by(optimizer)
        try:
            own = self._host.read_gradients(parameters, losses)
        except (RuntimeError, TypeError) as error:
            if not self._has_failed:
                say(f"GradGuard: the gradients cannot be read, so such steps go unchecked ({error!r})")
            self._has_failed = True
            own = Reading([UNREADABLE] * len(parameters), [0.0] * len(parameters), False)
        if own is None:
            return None
        key = key_of(self._host, optimizer)
        return Gradients(optimizer, key, names, parameters, own.verdicts, own.norms, own.loss, own.all_live)

    def voted(self, gradients: Gradients, flags: list[bool]) -> tuple[Gradients, list[bool]]:
        """The verdicts on whole parameters, and each flag of any rank that steps with this one, in one collective."""
        ranks = self.ranks_stepping(gradients.optimizer)
        if ranks.size == 1 or not self.is_sharded(gradients.optimizer):
            return gradients, [bool(vote) for vote in ranks.highest([*flags])] if flags else []
        votes = ranks.highest([*flags, *gradients.verdicts])
        verdicts = votes[len(flags) :]
        gradients = gradients._replace(verdicts=verdicts, all_live=verdicts.count(LIVE) == len(verdicts))
        return gradients, [bool(vote) for vote in votes[: len(flags)]]
