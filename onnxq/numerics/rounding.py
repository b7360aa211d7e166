"""Error-compensated rounding (GPTQ, arXiv 2210.17323): weights not yet rounded offset the others' errors."""

import numpy as np

from onnxq.numerics.arrays import Array
from onnxq.numerics.number_format import NumberFormat

_DAMPING = 0.01  # the share of each variance, and of their median, that is added to the Hessian's diagonal
_NARROW_SPAN = 16  # so many inputs, or fewer, are rounded one by one


def error_feedback(covariance: Array, noise: float, shrinkage: float, mean: Array | None = None) -> tuple[Array, Array]:
    """The order to round in, and how much of each input's rounding error each of the later ones takes over.

    `covariance` is that of the layer's K inputs, [groups, K, K]. `noise` is the variance that quantizing adds to every
    input, and `shrinkage` inflates each input's own variance by that share. With the inputs' `mean`, [groups, K], the
    error that it causes counts too.

    The order is [K], and rounding goes from its end to its start. The feedback is [groups, K, K], in that order: the L
    of the damped Hessian's LDL factorization. This form of GPTQ, known as LDLQ, needs no inverse.
    """
    variances = _diagonals(covariance)
    order = np.argsort(variances.sum(0), kind="stable")  # GPTQ's act-order: the input that varies most is rounded first
    hessian = covariance[:, order][:, :, order]

    diagonal = np.arange(covariance.shape[-1])
    floor = _DAMPING * np.median(variances, axis=1, keepdims=True) + noise + 1e-30
    hessian[:, diagonal, diagonal] += (_DAMPING + shrinkage) * variances[:, order] + floor
    if mean is not None:
        mean = mean[:, order].astype(hessian.dtype)
        hessian += mean[:, :, None] * mean[:, None, :]

    feedback = np.linalg.cholesky(hessian)
    feedback /= _diagonals(feedback)[:, None, :].copy()
    return order, feedback


def compensated_levels(
    exact: Array, order: Array, feedback: Array, number_format: NumberFormat, steps: Array | None = None
) -> Array:
    """Round weights to levels, with the `order` and `feedback` from `error_feedback`.

    `exact` is the weights divided by their scales, [groups, outputs, K], and the result has that shape. If the scales
    vary along K, `steps` has them, in that shape too.
    """
    # From here on, arrays are [groups, K, outputs], with K in `order`. Rounded levels replace exact ones in place.
    levels = np.ascontiguousarray(exact.transpose(0, 2, 1)[:, order], np.float32)
    ordered_steps = np.ones((1, len(order), 1), np.float32)
    if steps is not None:
        ordered_steps = steps.transpose(0, 2, 1)[:, order]
    errors = np.empty_like(levels)  # of the inputs that are rounded, times their steps
    carried = np.zeros_like(levels)  # what each input takes over from spans that are finished

    def round_span(start: int, end: int) -> None:
        """Round from `end` down to `start`. Halving the span puts nearly all the work into large matrix products."""
        if end - start <= _NARROW_SPAN:
            round_one_by_one(start, end)
            return
        middle = (start + end) // 2
        round_span(middle, end)
        shares = feedback[:, middle:end, start:middle].swapaxes(1, 2)
        carried[:, start:middle] += shares @ errors[:, middle:end]
        round_span(start, middle)

    def round_one_by_one(start: int, end: int) -> None:
        for index in reversed(range(start, end)):
            done = slice(index + 1, end)
            step = ordered_steps[:, index]
            from_this_span = (feedback[:, None, done, index] @ errors[:, done])[:, 0]
            compensated = levels[:, index] + (carried[:, index] + from_this_span) / step
            rounded = number_format.round(compensated)
            rounded.clip(number_format.low, number_format.high, out=rounded)
            errors[:, index] = (levels[:, index] - rounded) * step
            levels[:, index] = rounded

    round_span(0, len(order))
    original_order = np.argsort(order)
    return number_format.cast(levels)[:, original_order].transpose(0, 2, 1)


def ridge_regression(scatter: Array, products: Array, ridge: float) -> Array:
    """The weights, [K, N], that best predict N values from K inputs.

    `scatter` sums the products of the centred inputs with each other, and `products` those with the values. `ridge`
    inflates each input's own variance by that share.
    """
    from scipy.linalg import cho_factor, cho_solve  # slow to import

    variances = np.diag(scatter)
    damping = (_DAMPING + ridge) * variances + _DAMPING * np.median(variances) + 1e-30
    factor = cho_factor(scatter + np.diag(damping), check_finite=False)
    return np.asarray(cho_solve(factor, products, check_finite=False))


def _diagonals(matrices: Array) -> Array:
    """A view, [groups, K], of [groups, K, K]."""
    return np.einsum("gii->gi", matrices)
