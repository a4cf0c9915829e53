"""The result of a run, as plain data. docs/measuring.md describes the file."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeFloat,
    model_serializer,
    model_validator,
)

SCHEMA = 1

Labels = dict[str, bool | int | float | str]
Status = Literal["ok", "skipped", "failed", "wrong"]
PngName = Annotated[
    str, Field(pattern=r"^\w[\w.-]*\.png$")
]  # beside the result file, never elsewhere

BASELINES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}  # by the run's dtype
CONTROL = "control"  # the baseline entered a second time, to show the noise
UNRELATED = "other seed"  # the baseline's images from other noise, to show what unrelated scores
CROWDED = "timed while other programs took the CPU's cores"  # a row's flag
# What the first release knew of its studies, and so did not store.
UNSTORED = {"micro": {"rival": "fp8"}, "adaln": {"baseline": "chain", "control": "cast"}}
HIDDEN = {
    "ffn": "the output's bias hid most of a block's error",
    "vram_drift": "the residual hid part of the drift",
    "images": "the residual hid part of the error of each fused block",
}


class Row(BaseModel):
    """What one contender did on one case in one mode."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    case: Labels
    contender: str
    mode: Labels
    status: Status = "ok"
    reason: str | None = None
    impl: str | None = None
    emulated: bool = False
    metrics: dict[str, int | FiniteFloat | None] = {}
    samples_us: list[NonNegativeFloat] = []
    series: dict[str, list[float]] = {}
    flags: list[str] = []
    artifacts: list[PngName] = []
    identical: bool = False  # to the reference, so that its PSNR is infinite
    unmeasured: dict[str, str] = {}  # why a metric is null
    device: str | None = None  # its model; older runs name it in their environment alone
    worker: str | None = None  # on a cluster

    @property
    def key(self) -> str:
        return json.dumps([self.case, self.contender, self.mode], sort_keys=True)

    @model_serializer(mode="wrap")
    def _without_empty_extras(self, dump: Callable[["Row"], dict[str, Any]]) -> dict[str, Any]:
        optional = ("artifacts", "identical", "unmeasured", "device", "worker")
        return {key: value for key, value in dump(self).items() if value or key not in optional}


class Result(BaseModel):
    """`complete` says that the run reached its end; rows may have failed on the way."""

    model_config = ConfigDict(extra="allow", populate_by_name=True)

    version: Literal[1] = Field(default=1, alias="schema")
    study: str
    complete: bool
    parameters: dict[str, Any]
    environment: dict[str, Any]
    rows: list[Row]
    question: str | None = None  # none in the first release, whose runs their notebooks draw
    baseline: str = ""
    control: str = ""  # the contender that `CONTROL` repeats
    rival: str | None = None  # a second contender to give speedups over
    definitions: dict[str, str] = {}  # checksums of the code that was measured, for resuming
    finding: str | None = None  # the study's own, in place of the general one
    overview: bool = True  # whether the report has the general figures
    sections: dict[str, dict[str, Any]] = {}  # the study's own, as drawn
    files: dict[str, bytes] = Field(default={}, exclude=True, repr=False)  # the rows' artifacts

    @model_validator(mode="after")
    def _rows_are_distinct(self) -> "Result":
        if len({row.key for row in self.rows}) < len(self.rows):
            raise ValueError("two rows have the same case, contender and mode")
        return self

    @model_validator(mode="after")
    def _has_a_baseline(self) -> "Result":
        if not self.baseline:
            self.baseline = BASELINES.get(str(self.parameters.get("dtype")), "bf16")
            for name, value in UNSTORED.get(self.study, {}).items():
                setattr(self, name, value)
        self.control = self.control or self.baseline
        return self

    @property
    def contenders(self) -> list[str]:
        """In the order that they were asked for, the control left out."""
        present = [row.contender for row in self.rows if row.contender != CONTROL]
        formats = self.parameters.get("formats")
        asked = [self.baseline, *(formats if isinstance(formats, list) else ())]
        return list(dict.fromkeys([name for name in asked if name in present] + present))

    @property
    def hidden_error(self) -> str | None:
        """Why its errors are too low, if they are. Only the first release stored no definitions."""
        if self.definitions:
            return None
        shown = (self.study != "images" or "block_format_error" in row.series for row in self.rows)
        return HIDDEN.get(self.study) if any(shown) else None

    @property
    def yardsticks(self) -> set[str]:
        """The contenders that are there to be measured against."""
        return {self.baseline, self.control, CONTROL}

    @property
    def faults(self) -> list[Row]:
        return [row for row in self.rows if row.status in ("failed", "wrong")]

    def select(
        self, contender: str | None = None, case: Labels | None = None, mode: Labels | None = None
    ) -> list[Row]:
        """The `ok` rows that have all the given labels."""
        return [
            row
            for row in self.rows
            if row.status == "ok"
            and contender in (None, row.contender)
            and (case or {}).items() <= row.case.items()
            and (mode or {}).items() <= row.mode.items()
        ]

    def metric(
        self, name: str, contender: str, case: Labels | None = None, mode: Labels | None = None
    ) -> float | None:
        """The metric from the first matching row that has it."""
        values = (row.metrics.get(name) for row in self.select(contender, case, mode))
        return next((value for value in values if value is not None), None)
