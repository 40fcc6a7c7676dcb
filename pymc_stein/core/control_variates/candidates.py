"""The candidate regressions that all quantities share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pymc_stein.core.control_variates.families import monomials
from pymc_stein.core.control_variates.families.family import ControlFamily, concatenate_families
from pymc_stein.core.control_variates.families.hierarchy import HierarchyControls
from pymc_stein.core.control_variates.families.kernel import build_kernel_families
from pymc_stein.core.control_variates.families.single_coordinate import SingleCoordinateControls
from pymc_stein.core.control_variates.features import Features
from pymc_stein.core.control_variates.options import Penalty, ZvcvOptions
from pymc_stein.core.regression.crossfit import FoldRegression, RidgeCrossFit
from pymc_stein.runtime.threads import map_in_threads

DRAWS_PER_CONTROL = 6  # With fewer, the noise in the slopes cancels the variance reduction.
MAX_CONTROLS = 700  # Each fold's factorization is cubic in their number.
# The scores themselves help with fewer draws per control, and in larger numbers.
DRAWS_PER_SCORE = 2
MAX_SCORE_CONTROLS = 1500
MAX_PENALIZED_CONTROLS = 1500
RIDGE_GRID = (0.0, 0.01, 0.3)  # Each ridge costs one more factorization.
WIDE_RIDGE_GRID = (1e-8, 1e-4, 0.02, 0.5)
KERNEL_RIDGE_GRID = (1e-11, 1e-7, 1e-3)
L1_RATIOS = {"lasso": 1.0, "elastic_net": 0.5}
MIN_DIM_FOR_HIERARCHY = 30
MIN_DRAWS_FOR_HIERARCHY = 400
# A posterior is sparse if it has this many coordinates and the hierarchy leaves at most this
# fraction of their scores unexplained. The regression on all the scores is then fitted only for
# quantities with more than RESIDUAL_VARIANCE_THRESHOLD of their variance left.
MIN_DIM_FOR_SPARSE = 200
MAX_UNEXPLAINED_FRACTION = 0.02
RESIDUAL_VARIANCE_THRESHOLD = 0.05
NO_VARIANCE_THRESHOLD = -1.0


@dataclass(frozen=True, eq=False)
class Candidate:
    """A family of controls with its cross-fitted regression, which is factored on first use.

    Attributes
    ----------
    features, family
        The training draws, and the controls to evaluate at them.
    ridges
        The ridge penalties to try, unless ``penalty`` selects others.
    penalty
        The argument of ``zvcv``.
    variance_threshold
        The candidate is used only for a batch in which some standardized quantity has a larger
        variance after its per-quantity controls.
    """

    features: Features
    family: ControlFamily
    ridges: Sequence[float] = (0.0,)
    penalty: Penalty = None
    variance_threshold: float = NO_VARIANCE_THRESHOLD

    @property
    def is_always_used(self) -> bool:
        return self.variance_threshold < 0

    @cached_property
    def regression(self) -> FoldRegression:
        controls = self.family.evaluate(self.features)
        weights = self.features.weights
        source_folds = self.family.source_folds
        gram_function = self.features.scaling.compute_gram
        if self.penalty in L1_RATIOS:
            from pymc_stein.core.regression.elastic_net import ElasticNet

            l1_ratio = L1_RATIOS[str(self.penalty)]
            return ElasticNet(controls, l1_ratio, weights, source_folds, gram_function)
        ridges = WIDE_RIDGE_GRID if self.penalty == "ridge" else self.ridges
        return RidgeCrossFit(
            controls, self.family.tier_sizes, ridges, weights, source_folds, gram_function
        )


def build_candidates(
    features: Features, options: ZvcvOptions
) -> tuple[list[Candidate], SingleCoordinateControls | None]:
    """Build and factor the candidates that ``options`` select.

    Returns
    -------
    candidates
        The regressions that all quantities share.
    coordinate_controls
        The builder of per-quantity controls for the default options, and otherwise ``None``.
    """
    scaling = features.scaling
    max_controls = min(features.sample_count / DRAWS_PER_CONTROL, MAX_CONTROLS)
    coordinate_controls = None
    if options.method != "polynomial":
        candidates = build_kernel_candidates(features, options, max_controls)
    elif options.is_default:
        candidates, coordinate_controls = build_default_candidates(features, max_controls)
    else:
        max_penalized = min(features.sample_count, MAX_PENALIZED_CONTROLS)
        order = options.order or max(monomials.find_max_order(scaling, max_penalized), 1)
        candidates = build_polynomial_candidates(features, order, options.penalty, max_controls)

    if basis_size := len(scaling.basis_columns):
        # The user's controls are fitted jointly with the last compatible family.
        family = ControlFamily(Features.standardize_basis, [basis_size])
        compatible_families = [
            candidate.family
            for candidate in candidates
            if candidate.is_always_used and candidate.family.source_folds is None
        ]
        if compatible_families:
            family = concatenate_families(family, compatible_families[-1])
        ridges = select_ridges(basis_size, max_controls)
        candidates.append(Candidate(features, family, ridges, options.penalty))
    fit_shared_candidates(candidates)
    return candidates, coordinate_controls


def select_ridges(control_count: int, max_controls: float) -> Sequence[float]:
    """Return the ridges to try. They matter only where there are few draws per control."""
    return RIDGE_GRID if control_count > max_controls else (0.0,)


def build_default_candidates(
    features: Features, max_controls: float
) -> tuple[list[Candidate], SingleCoordinateControls]:
    """Build the hierarchy, field and polynomial candidates, as far as the draws support them."""
    scaling = features.scaling
    dim = scaling.dim
    candidates = []

    is_sparse = False
    if dim >= MIN_DIM_FOR_HIERARCHY and features.sample_count >= MIN_DRAWS_FOR_HIERARCHY:
        hierarchy = HierarchyControls(features)
        candidates.append(Candidate(features, hierarchy.build_family()))
        is_sparse = (
            dim >= MIN_DIM_FOR_SPARSE and hierarchy.unexplained_fraction < MAX_UNEXPLAINED_FRACTION
        )

    field_candidate = None
    if dim <= min(features.sample_count / DRAWS_PER_SCORE, MAX_SCORE_CONTROLS):
        field_candidate = Candidate(
            features,
            monomials.build_field_family(scaling, max_controls),
            variance_threshold=RESIDUAL_VARIANCE_THRESHOLD if is_sparse else NO_VARIANCE_THRESHOLD,
        )
        candidates.append(field_candidate)

    order = monomials.find_max_order(scaling, max_controls)
    if order > 1:
        candidates.append(Candidate(features, monomials.build_polynomial_family(scaling, order)))
    fit_shared_candidates(candidates)

    score_regression = None
    if field_candidate is not None and not is_sparse:
        assert isinstance(field_candidate.regression, RidgeCrossFit)
        score_regression = field_candidate.regression.truncate_controls(dim)
    return candidates, SingleCoordinateControls(features, score_regression, max_controls)


def fit_shared_candidates(candidates: list[Candidate]) -> None:
    """Factor, in threads, the regressions that every quantity needs."""
    required = [candidate for candidate in candidates if candidate.is_always_used]
    list(map_in_threads(lambda candidate: candidate.regression, required))


def build_polynomial_candidates(
    features: Features, order: int, penalty: Penalty, max_controls: float
) -> list[Candidate]:
    """Build candidates for the scores and for polynomials up to ``order``, if the tails allow."""
    scaling = features.scaling
    candidates = []
    # The polynomials' first tier also holds the scores, except those of heavy-tailed coordinates.
    if len(scaling.light_tailed_indices) < scaling.dim or penalty in ("auto", None):
        score_family = monomials.build_field_family(scaling, max_controls=0)
        candidates.append(Candidate(features, score_family, penalty=penalty))
    if len(scaling.light_tailed_indices):
        family = monomials.build_polynomial_family(scaling, int(min(order, scaling.max_safe_order)))
        ridges = select_ridges(family.tier_sizes[-1], max_controls)
        candidates.append(Candidate(features, family, ridges, penalty))
    return candidates


def build_kernel_candidates(
    features: Features, options: ZvcvOptions, max_controls: float
) -> list[Candidate]:
    """Build the control functional candidates, which for ``"secf"`` include polynomials."""
    candidates = []
    families = build_kernel_families(features, options)
    order = options.order or min(monomials.find_max_order(features.scaling, max_controls), 2)
    if options.method == "secf" and order:
        candidates = build_polynomial_candidates(features, order, None, max_controls)
        polynomials = candidates[-1].family
        single_tier = ControlFamily(polynomials.evaluate, polynomials.tier_sizes[-1:])
        families = [concatenate_families(single_tier, family) for family in families]
    return candidates + [
        Candidate(features, family, KERNEL_RIDGE_GRID, options.penalty) for family in families
    ]
