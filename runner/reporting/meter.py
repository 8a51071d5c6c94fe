"""What a request has billed over all its attempts, and the limit on that."""

from dataclasses import dataclass

from runner.outcome import Failed
from runner.phrases import at_most, size

_WHY_BOUND = "A row access policy hides what some queries billed, so the tables that they read count whole. "


@dataclass
class Meter:
    bytes_billed: int = 0
    slot_ms: int = 0
    earlier_bytes_billed: int = 0
    # The figure holds the sizes of tables, in place of bytes that BigQuery hid.
    is_bound: bool = False
    earlier_is_bound: bool = False

    @property
    def request_bytes_billed(self) -> int:
        return self.earlier_bytes_billed + self.bytes_billed

    @property
    def request_is_bound(self) -> bool:
        return self.is_bound or self.earlier_is_bound

    def add(self, bytes_billed: int, slot_ms: int, is_bound: bool) -> None:
        self.is_bound |= is_bound
        self.bytes_billed += bytes_billed
        self.slot_ms += slot_ms

    def add_earlier_attempts(self, bytes_billed: int, is_bound: bool) -> None:
        self.earlier_is_bound |= is_bound and bytes_billed > 0
        self.earlier_bytes_billed += bytes_billed

    def check_budget(self, most: int | None) -> None:
        if most and self.request_bytes_billed > most:
            billed = at_most(self.request_is_bound) + size(self.request_bytes_billed)
            if self.earlier_bytes_billed:
                earlier = at_most(self.earlier_is_bound) + size(self.earlier_bytes_billed)
                billed += f" ({earlier} of it in earlier attempts)"
            raise Failed(
                f"Over budget: billed {billed}, and DBT_RUNNER_MAX_BYTES_BILLED is {size(most)}. "
                f"{_WHY_BOUND if self.request_is_bound else ''}Raise it to resume, or make the models cheaper."
            )
