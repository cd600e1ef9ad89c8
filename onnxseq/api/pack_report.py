"""What `pack` did, for people and for scripts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from onnxseq.checking.accuracy import Accuracy
from onnxseq.errors import printable


@dataclass
class PackReport:
    packed: dict[str, int] = field(default_factory=dict)
    native: dict[str, int] = field(default_factory=dict)
    left: list[tuple[str, str]] = field(default_factory=list)
    fused: dict[str, int] = field(default_factory=dict)
    pruned: int = 0  # of those, how many run only on the positions that an output needs
    padded_outputs: dict[str, str] = field(default_factory=dict)  # "zero" or "unchanged"
    largest_difference: float | None = None
    quantisation_spread: float | None = None
    int8_error: float | None = None  # root mean square, relative to the float32 outputs
    int8_accuracy: Accuracy | None = None
    batches: int = 0
    speed_up: dict[str, float] = field(default_factory=dict)
    timed_on: str = ""
    was_packed: bool = False  # before this
    widened: bool = False  # from float16 to float32
    branched: list[str] = field(default_factory=list)  # the Ifs whose branches were rewritten
    batch_freed: bool = False
    batch_fixed_by: str = ""  # why a batch that is fixed at 1 stays so

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"left": [{"node": n, "reason": why} for n, why in self.left]}

    def __str__(self) -> str:
        rows, by_reason = list(self._preparations()), defaultdict(list)
        for title, counts in (
            ("packed", self.packed),
            ("native kernel", self.native),
            ("fused", self.fused),
        ):
            if counts:
                rows.append((title, ", ".join(f"{n} {name}" for name, n in counts.items())))
        if self.pruned:
            rows.append(("pruned", f"{self.pruned} of them run only where an output reads them"))
        for node, reason in self.left:
            by_reason[reason].append(node)
        for reason, (first, *others) in by_reason.items():
            rows.append(("left", f"{first}{f' and {len(others)} more' * bool(others)}: {reason}"))
        for name, state in self.padded_outputs.items():
            rows.append(("output", f"{name} is {state}" + " at the padding" * (state == "zero")))
        if self.largest_difference is not None:
            text = (
                f"at most {self.largest_difference:.2g} from the source, in {self.batches} batches"
            )
            if self.quantisation_spread is not None:
                how = "with its rounding" if self.widened else "quantised"
                text += f" ({how}, it differs from itself by {self.quantisation_spread:.2g})"
            rows.append(("difference", text))
        if self.int8_accuracy is not None:
            rows.append(("int8", str(self.int8_accuracy)))
        elif self.int8_error is not None:
            rows.append(("int8", f"moves the outputs by {self.int8_error:.2%} of their size"))
        if self.speed_up:
            ratios = ", ".join(f"{ratio:.2f}x {name}" for name, ratio in self.speed_up.items())
            rows.append(("speed-up", f"{ratios}, on {self.timed_on}"))
        lines = [f"{title:<15}{printable(text)}" for title, text in rows]
        is_changed = self.packed or self.native or self.fused or self.batch_freed
        if not is_changed and self.int8_error is None:
            why = "" if self.left else ": it has no recurrence, attention or product to take over"
            why = ": it is already packed" if self.was_packed else why
            lines.append(f"Nothing to gain, so the model is unchanged{why}.")
        elif self.speed_up and max(self.speed_up.values()) < 1.05:
            lines.append("Nothing to gain on these inputs.")
        return "\n".join(lines)

    def _preparations(self) -> Iterator[tuple[str, str]]:
        if self.batch_freed:
            yield "batch", "freed: it was fixed at 1, and the rows are independent"
        elif self.batch_fixed_by:
            yield "batch", f"stays fixed at 1, since {self.batch_fixed_by}"
        if self.widened:
            yield "float16", "computed in float32; the inputs and outputs keep their types"
        for name in self.branched:
            yield (
                "branches",
                f"{name} has the rest of the model in both branches, and each is counted",
            )
