"""The linear fits that several maps share."""

from collections.abc import Sequence

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.maps.feature_map import Linear


def covariance(rows: Array, weights: Array | None = None) -> Array:
    centred = rows - np.average(rows, axis=0, weights=weights)
    if weights is not None:
        centred *= np.sqrt(weights / weights.mean())[:, None]
    return centred.T @ centred / len(rows)


def principal_axes(domains: Sequence[Array], size: int) -> Array:
    """The axes along which the domains vary most within themselves, widest first."""
    return np.linalg.eigh(sum(map(covariance, domains), np.zeros(1)))[1][:, ::-1][:, :size].copy()


def leading_axes(rows: Array, size: int) -> Array:
    """Nearly the principal axes, by subspace iteration, which is far quicker for wide rows."""
    centred = (rows - rows.mean(axis=0)).astype(np.float32)
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], min(size + 10, rows.shape[1])), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
    return basis @ principal_axes([(centred @ basis).astype(np.float64)], size)


def matrix_power(symmetric: Array, power: float) -> Array:
    values, vectors = np.linalg.eigh(symmetric)
    return vectors * np.maximum(values, 1e-12) ** power @ vectors.T


def domain_gap(source: Array, weights: Array | None, target: Array) -> Array:
    """A matrix that is large along the directions in which the domains' means or covariances differ."""
    means = target.mean(axis=0) - np.average(source, axis=0, weights=weights)
    spreads = covariance(target) - covariance(source, weights)
    return np.outer(means, means) + matrix_power(spreads @ spreads, 0.5)


def class_moments(rows: Array, membership: Array) -> tuple[Array, Array, Array]:
    """Each class's mass and sum of rows, and the rows' second moment. Moments of two tables add."""
    return membership.sum(axis=0), membership.T @ rows, (rows * membership.sum(axis=1)[:, None]).T @ rows


def within_class(mass: Array, sums: Array, second: Array, shrinkage: float) -> Array:
    scatter = (second - sums.T / np.maximum(mass, 1e-12) @ sums) / mass.sum()
    return scatter + (shrinkage * np.trace(scatter) / len(scatter) + 1e-6) * np.eye(len(scatter))


def discriminant(means: Array, within: Array, shares: Array) -> Linear:
    """Class scores for Gaussian classes with one covariance."""
    matrix = np.linalg.solve(within, means.T)
    return Linear(matrix, np.log(shares) - (means.T * matrix).sum(axis=0) / 2)


def logistic(rows: Array, membership: Array, penalty: float, start: Linear | None = None, steps: int = 60) -> Linear:
    """Multinomial logistic regression. `membership` holds each row's weight in its class's column."""
    from scipy.optimize import minimize

    # Class-major and single precision: the sums over classes then run along whole rows.
    design = np.vstack([rows.T, np.ones(len(rows))]).astype(np.float32)
    wanted, total = membership.T.astype(np.float32, order="C"), membership.sum()
    weights = wanted.sum(axis=0)
    ridge = np.append(np.full(rows.shape[1], penalty), 1e-2)

    def objective(flat: Array) -> tuple[float, Array]:
        coefficients = flat.reshape(len(wanted), -1)
        logs = log_softmax((coefficients.astype(np.float32) @ design).T).T
        loss = (ridge * coefficients**2).sum() / 2 - (wanted * logs).sum(dtype=np.float64)
        slope = (np.exp(np.maximum(logs, -30)) * weights - wanted) @ design.T + ridge * coefficients
        return loss / total, slope.ravel() / total

    first = np.zeros((len(wanted), len(design))) if start is None else np.vstack([start.matrix, start.offset]).T
    best = minimize(objective, first.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": steps, "ftol": 1e-6})
    solution = best.x.reshape(first.shape).T
    return Linear(solution[:-1].copy(), solution[-1].copy())


def surest(log_proba: Array, share: float) -> tuple[Array, Array]:
    """That share of the rows guessed to be in each class, and those guesses."""
    guesses = log_proba.argmax(axis=1)
    order = np.lexsort((np.partition(log_proba, -2, axis=1)[:, -2], guesses))
    sizes = np.bincount(guesses, minlength=log_proba.shape[1])
    place = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    rows = order[place < share * sizes[guesses[order]]]
    return rows, guesses[rows]
