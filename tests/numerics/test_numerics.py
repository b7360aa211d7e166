"""The calibration methods and integer formats, against numpy, brute force and the ONNX reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from benchmarks.brute_force import HEAVY_TAILS, brute_force_kl, brute_force_tvm, draw
from onnxq.numerics.entropy import kl_threshold, tvm_kl_threshold
from onnxq.numerics.histogram import Histogram
from onnxq.numerics.integer_format import INT8, IntegerFormat
from onnxq.numerics.metrics import is_worse
from onnxq.numerics.moments import Moments
from onnxq.numerics.ranges import threshold
from onnxq.numerics.rounding import compensated_levels, error_feedback
from onnxq.numerics.scale import Granularity, OperandSpec, covering_scale
from onnxq.numerics.weight_ranges import choose_weight_scale
from tests.nets import F32, Net, normal

heavy_tails = pytest.mark.parametrize("kind", HEAVY_TAILS)
# In the second, each sample is large enough for its bulk to be sampled.
sample_sizes = pytest.mark.parametrize("shape", [(100, 4000), (24, 100_000)])


def histogram_of(*batches):
    histogram = Histogram()
    for batch in batches:
        histogram.add(batch, len(batch))
    return histogram


@heavy_tails
@sample_sizes
@pytest.mark.parametrize("percent", [90, 99.9, 99.99, 99.999, 100])
def test_percentile_is_numpys(kind, shape, percent):
    values = draw(kind, shape)
    found = threshold(histogram_of(values), "percentile", INT8, percent)
    assert found == pytest.approx(np.percentile(np.abs(values), percent), rel=0.02)


def test_percentile_of_a_sparse_tensor_counts_zeros_as_three_quarters():
    values = np.abs(normal(1, 20_000))
    histogram = histogram_of(values, np.zeros((100, 20_000), F32))
    assert threshold(histogram, "percentile", INT8, 99.9) == pytest.approx(np.percentile(values, 99.6), rel=0.01)


@heavy_tails
@sample_sizes
def test_kl_is_near_a_brute_force_search(kind, shape):
    values = draw(kind, shape)
    tolerance = {(100, 4000): 0.015, (24, 100_000): 0.06}[shape]
    assert threshold(histogram_of(values), "kl", INT8) == pytest.approx(brute_force_kl(values), rel=tolerance)


@pytest.mark.parametrize(("kind", "tolerance"), [("student", 0.12), ("laplace", 0.085)])
def test_tvms_kl_is_near_a_brute_force_search(kind, tolerance):
    values = draw(kind, (100, 4000))
    assert tvm_kl_threshold(histogram_of(values)) == pytest.approx(brute_force_tvm(values), rel=tolerance)


def test_kl_does_not_collapse_onto_a_spike():
    values = np.abs(normal(100, 4000))
    values[:, :3600] = 0.05
    assert brute_force_kl(values) < 1
    assert kl_threshold(histogram_of(values)) > 3


@heavy_tails
def test_mse_has_the_least_squared_error(kind):
    values = draw(kind, (50, 4000))

    def error(limit):
        return np.square(np.clip(np.rint(values * 127 / limit), -127, 127) * limit / 127 - values).sum()

    best = min(map(error, np.linspace(0.1, 1, 60) * np.abs(values).max()))
    assert error(threshold(histogram_of(values), "mse", INT8)) < 1.03 * best


@given(st.integers(0, 999), st.sampled_from([7, 500, 70_000]), st.permutations(range(6)), st.integers(1, 5))
def test_histograms_merge_exactly(seed, size, order, cut):
    values = normal(6, size, seed=seed) * (10.0 ** np.random.default_rng(seed).integers(-12, 12, (6, 1))).astype(F32)
    values[0] = 0
    merged, whole = histogram_of(values[order[:cut]]), histogram_of(values)
    merged.merge(histogram_of(*values[order[cut:], None]))
    assert (merged.amax, merged.zeros) == (np.abs(values).max(), whole.zeros)
    assert (merged.first_bin, merged.counts.tolist()) == (whole.first_bin, whole.counts.tolist())
    assert merged.total == pytest.approx(values.size, rel=0.01)


@given(st.floats(-50, 1), st.floats(0.01, 50), st.sampled_from([INT8, IntegerFormat("uint8", 0, 255, 8, True)]))
def test_quantizing_is_the_onnx_specs(low, high, grid):
    scale, values = covering_scale(low, high, OperandSpec(grid), "max"), np.append(30 * normal(200), F32(0))
    net = Net(19)
    levels = net.op("QuantizeLinear", net.input([201]), scale.step, scale.zero_point.astype(grid.dtype))
    model = net.model(net.op("DequantizeLinear", levels, scale.step, scale.zero_point.astype(grid.dtype)))
    np.testing.assert_array_equal(scale.round_trip(values), ReferenceEvaluator(model).run(None, {"x": values})[0])
    assert scale.round_trip(values)[-1] == 0


def test_weight_scales():
    weight, grid = draw("student", (8, 2000)), IntegerFormat("int4", -7, 7, 4)
    by_max, by_mse, by_power = (
        choose_weight_scale(weight, OperandSpec(grid, Granularity(0)), method) for method in ("max", "mse", "power2")
    )
    np.testing.assert_allclose(by_max.step, np.abs(weight).max(1) / 7, rtol=1e-6)
    assert np.square(by_mse.round_trip(weight) - weight).sum() < np.square(by_max.round_trip(weight) - weight).sum() / 2
    np.testing.assert_array_equal(by_power.step * 8, 2 ** np.ceil(np.log2(np.abs(weight).max(1))))


def test_moments_are_numpys_in_any_grouping():
    rows, total = normal(300, 12) + 100, Moments(1, 6)
    for part in np.split(rows, [7, 200]):
        one = Moments(1, 6, waiting=[part])
        one.flush()
        total.merge(one)
    np.testing.assert_allclose(total.mean[0], rows.mean(0, float))
    np.testing.assert_allclose(total.scatters[1][0] / 300, np.cov(rows[:, 6:].T, bias=True), atol=1e-4)


def test_compensated_rounding_is_gptq():
    inputs, exact = normal(500, 40) @ normal(40, 40, seed=2), 20 * normal(8, 40, seed=3)
    order, feedback = error_feedback(np.cov(inputs.T)[None], 0, 0)
    levels = compensated_levels(exact[None], order, feedback, INT8)[0]

    # The paper's own form, which inverts what remains of the Hessian at every step.
    variances = np.diag(np.cov(inputs.T))
    hessian = np.cov(inputs.T) + np.diag(0.01 * (variances + np.median(variances)))
    wanted, rest = exact.astype(float), list(order[::-1])
    while rest:
        inverse = np.linalg.inv(hessian[np.ix_(rest, rest)])
        wanted[:, rest] -= np.outer(wanted[:, rest[0]] - np.rint(wanted[:, rest[0]]), inverse[0] / inverse[0, 0])
        rest.pop(0)
    assert (levels == np.rint(wanted)).mean() > 0.98
    assert np.square(inputs @ (levels - exact).T).sum() < 0.7 * np.square(inputs @ (np.rint(exact) - exact).T).sum()


def test_a_loss_counts_only_beyond_chance():
    noises = np.ones(16)
    assert is_worse(1.2 * noises, noises, 0.3)
    assert not is_worse(1.05 * noises, noises, 0.3)
    assert not is_worse(np.append(noises[1:], 5), noises, 0.3)
    assert is_worse(np.append(noises[1:], 500), noises, 0.3)


@given(st.integers(0, 999), st.integers(1, 1024))
def test_counting_a_few_values_at_a_time_gives_the_same_histogram(seed, size):
    values = normal(3000, seed=seed) * (10.0 ** np.random.default_rng(seed).integers(-9, 9, 3000)).astype(F32)
    values[:3] = 0, np.inf, np.nan
    whole, pieces = histogram_of(values[None]), histogram_of(*np.array_split(values[None], -(-3000 // size), axis=1))
    assert (pieces.low, pieces.high, pieces.zeros, pieces.first_bin) == (whole.low, whole.high, 1, whole.first_bin)
    assert pieces.counts.tolist() == whole.counts.tolist()
