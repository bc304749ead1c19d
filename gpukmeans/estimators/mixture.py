"""Gaussian mixtures."""

import functools
import math
import os
import warnings
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, NamedTuple

from sklearn.base import DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted

from gpukmeans.arrays import Array, convert_like, to_numpy
from gpukmeans.core.empty_clusters import find_distinct_rows
from gpukmeans.core.loop import IterationResult
from gpukmeans.core.mixture import (
    ExpectationMaximization,
    Mixture,
    as_gaussians,
    count_parameters,
    draw_rows,
    expand_cholesky,
    get_covariance_shape,
    has_cross_terms,
)
from gpukmeans.core.mixture_starts import initialize_mixture
from gpukmeans.core.moments import sum_free_energy
from gpukmeans.estimators.base import INTERNAL_FILES
from gpukmeans.estimators.inputs import ValidatedInput
from gpukmeans.estimators.mixture_inputs import validate_initial_parameters
from gpukmeans.estimators.sklearn_private import Interval, StrOptions
from gpukmeans.estimators.soft_assignment import SoftAssignmentEstimator
from gpukmeans.kernels.portable.mixture import Gaussians


class MixtureState(NamedTuple):
    """An iteration's new parameters, with the sizes and inertia under the previous ones."""

    iteration: int
    centers: Array
    sizes: Array
    inertia: float  # minus the total log-likelihood
    weights: Array
    covariances: Array
    precisions_cholesky: Array


class GaussianMixture(DensityMixin, SoftAssignmentEstimator):
    """A mixture of Gaussians fitted by expectation-maximization: a drop-in for scikit-learn's, with weights.

    Parameters
    ----------
    n_components : int, default=1
        The number of Gaussians.
    covariance_type : "full", "tied", "diag" or "spherical", default="full"
        A matrix for each component, one matrix for all, a variance for each column, or a single variance.
    tol : float, default=1e-3
        Stop once the mean log-likelihood changes by less than this.
    reg_covar : float, default=1e-6
        Added to every variance, so that a component cannot collapse.
    max_iter : int, default=100
        The maximum number of iterations in one run.
    n_init : int, default=1
        The number of runs. The one with the highest log-likelihood is kept.
    init_params : "kmeans", "k-means++", "random" or "random_from_data", default="kmeans"
        The initialization method, as in scikit-learn.
    weights_init, means_init, precisions_init : array or None
        Initial parameters, shaped as the attributes. `init_params` supplies the rest.
    random_state : int, RandomState or None
        Seeds the initialization and `sample`.
    warm_start : bool, default=False
        Continue from the parameters of the previous fit.
    verbose : int, default=0
        Show a progress bar.
    verbose_interval
        Accepted as in scikit-learn. It has no effect.
    checkpoint, device, kernels, n_jobs
        As in `KMeans`.

    Attributes
    ----------
    weights_ : array of shape (n_components,)
    means_ : array of shape (n_components, n_features)
    covariances_, precisions_, precisions_cholesky_ : array
        With k components and d columns, of shape (k, d, d) if full, (d, d) if tied, (k, d) if diag and (k,)
        if spherical. They are float64 even for float32 rows if float32 could not resolve them.
    converged_ : bool
    n_iter_ : int
    lower_bound_ : float
        The mean log-likelihood before the last update.
    lower_bounds_ : list of float
    history_ : list of dict
        The `iteration`, `lower_bound` and `inertia` (minus the total log-likelihood) of each iteration.
    backend_ : str
        The device and kernels that ran.

    Examples
    --------
    >>> from gpukmeans import GaussianMixture
    >>> model = GaussianMixture(2, random_state=0).fit([[0], [1], [9], [10]])
    >>> sorted(model.means_.round(2).tolist())
    [[0.5], [9.5]]
    """

    _parameter_constraints = {
        **SoftAssignmentEstimator._parameter_constraints,
        "n_components": [Interval(Integral, 1, None, closed="left")],
        "covariance_type": [StrOptions({"full", "tied", "diag", "spherical"})],
        "reg_covar": [Interval(Real, 0, None, closed="left")],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "n_init": [Interval(Integral, 1, None, closed="left")],
        "init_params": [StrOptions({"kmeans", "k-means++", "random", "random_from_data"})],
        "weights_init": ["array-like", None],
        "means_init": ["array-like", None],
        "precisions_init": ["array-like", None],
        "warm_start": ["boolean"],
        "verbose_interval": [Interval(Integral, 1, None, closed="left")],
    }
    _k_name = "n_components"

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float = 1e-6,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        checkpoint: str | os.PathLike[str] | None = None,
        device: str = "auto",
        kernels: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.checkpoint = checkpoint
        self.device = device
        self.kernels = kernels
        self.n_jobs = n_jobs

    @functools.cached_property
    def n_features_in_(self) -> int:  # type: ignore[override]
        """`fit` sets this. As in scikit-learn, a mixture may also be built by setting its attributes."""
        return self.means_.shape[1]

    def iter_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Iterator[Any]:
        """Fit as `fit` does, one iteration at a time.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        states : iterator of MixtureState
            Named tuples of `iteration`, `centers`, `sizes`, `inertia` (minus the total log-likelihood before
            the update), `weights`, `covariances` and `precisions_cholesky`.

        Examples
        --------
        >>> from gpukmeans import GaussianMixture
        >>> X = [[0], [1], [9], [10]]
        >>> next(GaussianMixture(2, random_state=0).iter_fit(X)).weights.round(2).tolist()
        [0.5, 0.5]
        """
        rows = self._prepare_training_input(X, sample_weight)

        def make_state(step: IterationResult) -> MixtureState:
            with rows.source.backend.activated():  # on the stream that made the step
                arrays = step.sizes, *step.parameters[:4]
                sizes, weights, means, *matrices = (rows.export(values.copy()) for values in arrays)
            return MixtureState(step.iteration, means, sizes, step.inertia, weights, *matrices)

        return map(make_state, self._iterate_fit(X, rows))

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return `predict(X)`.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        labels : int32 array of shape (n_samples,)

        Examples
        --------
        >>> from gpukmeans import GaussianMixture
        >>> X = [[0], [1], [9], [10]]
        >>> GaussianMixture(2, means_init=[[0], [9]], random_state=0).fit_predict(X).tolist()
        [0, 0, 1, 1]
        """
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> Array:
        """Find each row's most probable component.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)

        Returns
        -------
        labels : int32 array of shape (n_samples,)

        Examples
        --------
        >>> from gpukmeans import GaussianMixture
        >>> X = [[0], [1], [9], [10]]
        >>> GaussianMixture(2, means_init=[[0], [9]], random_state=0).fit(X).predict([[8]]).tolist()
        [1]
        """
        return self._evaluate(X, "labels")

    def score_samples(self, X: Any) -> Array:
        """Compute the logarithm of the mixture's density at each row.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)

        Returns
        -------
        log_densities : array of shape (n_samples,)

        Examples
        --------
        >>> from gpukmeans import GaussianMixture
        >>> X = [[0], [1], [9], [10]]
        >>> GaussianMixture(2, random_state=0).fit(X).score_samples([[1], [5]]).round(1).tolist()
        [-1.4, -40.7]
        """
        return self._evaluate(X, "free_energies", -0.5)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the weighted mean of `score_samples`.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        log_likelihood : float

        Examples
        --------
        >>> from gpukmeans import GaussianMixture
        >>> X = [[0], [1], [9], [10]]
        >>> round(GaussianMixture(2, random_state=0).fit(X).score(X), 2)
        -1.42
        """
        deviance, total_weight = self._compute_deviance(X, sample_weight)
        return -deviance / (2 * total_weight)

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """Compute the Bayesian information criterion.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)
        sample_weight : array of shape (n_samples,), optional
            Integer weights act as repeated rows.

        Returns
        -------
        bic : float
            Lower is better.

        Examples
        --------
        >>> from gpukmeans import GaussianMixture
        >>> X = [[0], [1], [9], [10]]
        >>> [round(GaussianMixture(k, random_state=0).fit(X).bic(X)) for k in (1, 2)]
        [26, 18]
        """
        deviance, total_weight = self._compute_deviance(X, sample_weight)
        return deviance + count_parameters(self.covariance_type, *self.means_.shape) * math.log(total_weight)

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Compute Akaike's information criterion.

        Parameters
        ----------
        X, sample_weight
            As in `bic`.

        Returns
        -------
        aic : float
            Lower is better.

        Examples
        --------
        >>> from gpukmeans import GaussianMixture
        >>> X = [[0], [1], [9], [10]]
        >>> [round(GaussianMixture(k, random_state=0).fit(X).aic(X)) for k in (1, 2)]
        [27, 21]
        """
        deviance, _ = self._compute_deviance(X, sample_weight)
        return deviance + 2 * count_parameters(self.covariance_type, *self.means_.shape)

    def sample(self, n_samples: int = 1) -> tuple[Array, Array]:
        """Draw rows from the mixture, seeded by `random_state`.

        Parameters
        ----------
        n_samples : int, default=1

        Returns
        -------
        X : float64 array of shape (n_samples, n_features)
        labels : array of shape (n_samples,)
            The component of each row, in ascending order.

        Examples
        --------
        >>> from gpukmeans import GaussianMixture
        >>> X = [[0], [1], [9], [10]]
        >>> rows, labels = GaussianMixture(2, random_state=0).fit(X).sample(3)
        >>> rows.shape
        (3, 1)
        """
        check_is_fitted(self)
        check_scalar(n_samples, "n_samples", Integral, min_val=1)
        mixture, rng = self._get_mixture(self.means_.shape[1]), check_random_state(self.random_state)
        X, labels = draw_rows(mixture, self.covariance_type, n_samples, rng)
        return convert_like(X, self.means_), convert_like(labels, self.means_)

    def _fit(self, rows: ValidatedInput) -> Iterator[IterationResult]:
        source, k, run = rows.source, self.n_components, self._make_context(rows)
        model = ExpectationMaximization(
            source, rows.input_range, self.covariance_type, k, self.reg_covar, self.tol
        )
        initial = validate_initial_parameters(self, source.n_features, source.dtype)
        is_warm_start = self.warm_start and hasattr(self, "converged_")
        n_init = 1 if is_warm_start else self.n_init

        def draw_start() -> Mixture:
            if is_warm_start:
                previous = self._get_mixture(source.n_features)
                if len(previous.means) != k:
                    raise ValueError(f"warm_start cannot go from {len(previous.means)} components to {k}.")
                return previous._replace(lower_bound=self.lower_bound_)
            return initialize_mixture(model, rows.metric, initial, self.init_params, k, run.rng)

        best = yield from run.find_best_run(model, draw_start, n_init, self.max_iter)
        mixture: Mixture = best.parameters
        if (distinct := find_distinct_rows(source, rows.metric, k)) is not None:
            _warn_convergence(
                f"Number of distinct rows ({len(distinct)}) found smaller than n_components ({k})."
            )
        elif self.max_iter and not best.converged:
            _warn_convergence("Best performing initialization did not converge. Increase max_iter or tol.")
        self.weights_, self.means_, self.covariances_, self.precisions_cholesky_ = map(
            rows.export, mixture[:4]
        )
        self.precisions_ = rows.export(expand_cholesky(mixture.precisions_cholesky, self.covariance_type))
        self.converged_, self.n_iter_, self.history_ = best.converged, len(best.history), best.history
        self.lower_bound_: float = mixture.lower_bound
        self.lower_bounds_ = [entry["lower_bound"] for entry in best.history]
        if n_init > 1:  # the best run need not be the last
            yield model.step(mixture)._replace(parameters=mixture, iteration=self.n_iter_)

    def _get_mixture(self, n_features: int) -> Mixture:
        """The fitted attributes on the host. Users may have set them, and kernels do not check shapes."""
        fitted = self.weights_, self.means_, self.covariances_, self.precisions_cholesky_
        mixture = Mixture._make([*map(to_numpy, fitted), -math.inf])
        k = len(mixture.means)
        shape = get_covariance_shape(self.covariance_type, k, n_features)
        if (shapes := [values.shape for values in mixture[:4]]) != [(k,), (k, n_features), shape, shape]:
            raise ValueError(
                f"The fitted weights, means, covariances and factors have shapes {shapes}, which do not "
                f"match {n_features} features and covariance_type={self.covariance_type!r}."
            )
        return mixture

    def _make_gaussians(self, rows: ValidatedInput) -> Gaussians:
        mixture = self._get_mixture(rows.source.n_features)
        return as_gaussians(mixture, self.covariance_type, rows.input_range, rows.source.dtype)

    def _compute_deviance(self, X: Any, sample_weight: Any) -> tuple[float, float]:
        """-2 times the total log-likelihood, and the total weight."""
        rows = self._prepare_inference_input(X, sample_weight)
        with rows.source.backend.activated():
            return rows.source.sum(sum_free_energy, self._make_gaussians(rows))

    @property
    def _has_cross_terms(self) -> bool:
        return has_cross_terms(self.covariance_type)


def _warn_convergence(message: str) -> None:
    warnings.warn(message, ConvergenceWarning, skip_file_prefixes=INTERNAL_FILES)
