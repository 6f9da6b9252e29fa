"""The guard's one clock. It counts optimizer steps, and is saved with the checkpoint."""

from dataclasses import dataclass, field

from lightning_gradguard.checks.base import schedule


@dataclass
class Clock:
    """An optimizer is known by its key, which is its place in the host's list."""

    #: The optimizer steps that are over. Several in one batch count as one. Until the first, so does each batch that
    #: the host does not call accumulation, or a loop that never steps would never be looked at.
    step: int = 0
    #: The steps that each optimizer has begun, and under `every_n_steps`, how many those were at its last check.
    steps_of: dict[str, int] = field(default_factory=dict)
    checked_at: dict[str, int] = field(default_factory=dict)
    #: The next step that the schedule records.
    next_record: int = schedule.next_record(0)
    #: The batches since the last step, and the number that it took, which is all that shows accumulation by hand.
    batches_since_step: int = 0
    batches_per_step: int = 1

    @property
    def expects_step(self) -> bool:
        """Whether the coming batch ends in an optimizer step, if that takes as many batches as the last one did."""
        return self.batches_since_step + 1 >= self.batches_per_step

    def tick(self) -> None:
        self.step += 1
        self.batches_per_step = self.batches_since_step + 1
        self.batches_since_step = 0
