"""The running error at one discrete choice, such as an ArgMax or an NMS."""

from collections.abc import Iterator

import numpy as np

from onnxq.evaluation.output_sums import TensorSums
from onnxq.evaluation.reference import ChoiceSpec, ChoiceValues
from onnxq.graph.layers import RANDOM_OPS
from onnxq.numerics.arrays import Array
from onnxq.numerics.hits import Hits
from onnxq.results.comparison import ChoiceError

_CONTROL_FLOW = ("If", "Loop", "Scan")


class ChoiceSums:
    """How often a model chooses as FP32 does, and the error in the tensors that it chooses by."""

    def __init__(self, spec: ChoiceSpec) -> None:
        self.spec = spec
        self.agreement = Hits()
        self.inputs = {position: TensorSums(name) for position, name in spec.inputs.items()}

    @property
    def is_seen(self) -> bool:
        return bool(self.agreement.tries) or any(sums.is_seen for sums in self.inputs.values())

    def add_results(self, want: ChoiceValues, got: ChoiceValues, *, continues: bool) -> None:
        """Count what was chosen alike. Noise is no choice, and the floats that control flow gives are never equal."""
        if self.spec.op in RANDOM_OPS:
            return
        for wanted, given in zip(want.results, got.results, strict=False):
            if wanted.dtype.kind != "f" or self.spec.op not in _CONTROL_FLOW:
                self.agreement.add(_same_choices(self.spec, wanted, given), continues)

    def result(self) -> ChoiceError:
        inputs = [sums.result() for sums in self.inputs.values() if sums.is_seen]
        return ChoiceError(self.spec.node, self.spec.op, self.agreement.percent, inputs)


def judged_inputs(spec: ChoiceSpec, want: ChoiceValues, got: ChoiceValues) -> Iterator[tuple[int, Array, Array]]:
    """The position of each judged input of a choice, with FP32's values and the other model's."""
    if len(want.inputs) == len(got.inputs):
        for position in spec.inputs:
            yield position, want.inputs[position], got.inputs[position]


def _same_choices(spec: ChoiceSpec, want: Array, got: Array) -> Array:
    """For each thing that was chosen, whether both models chose it. The order of a selection does not matter."""
    if want.shape != got.shape or spec.op == "NonMaxSuppression":
        wanted = {row.tobytes() for row in np.atleast_1d(want)}
        given = {row.tobytes() for row in np.atleast_1d(got)}
        return np.array([row in wanted and row in given for row in wanted | given], bool)
    if spec.op == "TopK":
        both = np.sort(np.concatenate([want, got], spec.axis), spec.axis)
        shared = np.count_nonzero(np.diff(both, axis=spec.axis) == 0)
        return np.arange(want.size) < shared
    if want.dtype == bool:
        return (want == got)[want | got]
    return np.asarray(want == got)
