"""Two techniques for weights in blocks, whose inputs stay float: activation-aware scaling, and the clipping search.

Both weigh each input channel's error by the variance of what it multiplies (AWQ, arXiv 2306.00978).
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from onnxq.graph.ir import Model
from onnxq.numerics.arrays import Array
from onnxq.numerics.clipping import least_error_scale
from onnxq.numerics.scale import Granularity
from onnxq.options.settings import Settings
from onnxq.passes.plan import Plan
from onnxq.passes.solve import QuantizedWeight, Solution, storable
from onnxq.progress import bar
from onnxq.refine.regions import Region
from onnxq.refine.row_forms import FEWEST_ROWS, floored, row_weights
from onnxq.refine.smoothing import InputForm, Sink, best_form
from onnxq.refine.statistics import RefinementStatistics, tunable_layers

_VARIANCE_POWERS, _GAIN_POWERS = (0.125, 0.1875, 0.25), (0.125, 0.25, 0.375)
_INSERTED_GAIN = 1.12  # 0.5 dB, for a Mul before the layer


def importance(rows: Sequence[Array]) -> Array | None:
    """Each channel's variance in a sample of rows, or None if those are too few or not finite."""
    if sum(map(len, rows)) < FEWEST_ROWS or not np.isfinite(sample := np.concatenate(rows)).all():
        return None
    return floored((sample * row_weights(sample)[:, None]).var(0, np.float64))


def scaled_form(region: Region, sinks: list[Sink], rows: Sequence[Array], block: int) -> InputForm:
    """The factors, variance ** a / gain ** b, under which rounding the weights adds the least noise."""
    if (variances := importance(rows)) is None:
        return InputForm(0.0)
    gains, blocks = floored(np.sum([sink.gains / sink.signal for sink in sinks], 0)), Granularity(1, block)

    def noise(factors: Array) -> float:
        reach = blocks.reduce(np.add, (variances / factors**2)[None])[0]
        largest = (blocks.reduce(np.maximum, np.abs(sink.priced_rows) * factors) for sink in sinks)
        return sum(x.output_shares @ np.square(y) @ reach / x.signal for x, y in zip(sinks, largest, strict=True))

    forms = [InputForm(noise(np.ones(region.channels)))]
    for variance_power, gain_power in product(_VARIANCE_POWERS, _GAIN_POWERS):
        factors = variances**variance_power / gains**gain_power
        factors /= np.exp(np.log(factors).mean())
        forms.append(InputForm(noise(factors), factors.astype(np.float32)))
    return best_form(region, forms, _INSERTED_GAIN)


def search_clipping(
    model: Model,
    plan: Plan,
    solution: Solution,
    measured: RefinementStatistics,
    settings: Settings,
    frozen: Container[str],
) -> Solution | None:
    """The solution with the best range for each block, or None if no weight has blocks whose scales are free."""
    in_blocks = {name for name, spec in plan.weights.items() if spec.granularity.block and name not in frozen}
    layers, weights = [x for x in tunable_layers(model, plan) if x.node.name in in_blocks], {}
    for layer in bar("clipping weights", "layers", layers) if layers else ():
        if (variances := importance(measured.rows.get(layer.data.name, ()))) is not None:
            scale = storable(least_error_scale(layer.weight, plan.weights[layer.node.name], variances), settings)
            weights[layer.node.name] = QuantizedWeight(scale, scale.quantize(layer.weight))
    return replace(solution, weights={**solution.weights, **weights}) if weights else None
