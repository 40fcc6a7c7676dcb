"""Speed of selection, the KSD and weights against other packages, whose results must agree."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import gaussian_kde
from stein_thinning.kernel import make_imq
from stein_thinning.stein import ksd as running_ksd
from stein_thinning.thinning import thin as reference_thin

from benchmarks.machine import estimate_min_selection_time
from benchmarks.peers import GoodpointsAdapter, make_coreax_ksd, make_coreax_thinning
from benchmarks.report import compute_geometric_mean, measure_min_time, print_table, report_target
from pymc_stein import core
from pymc_stein.core.kernel.cpu import backend as cpu_backend
from tests.support.helpers import compute_min_ksd

# Each is (sample count, dimension, thinned count).
FIXED_SIZES = [
    (4000, 4, 100),
    (10_000, 6, 200),
    (40_000, 20, 500),
    (4000, 200, 200),
    (200_000, 10, 300),
    (6000, 30, 75),
    (3200, 200, 250),
]
RANDOM_SIZE_COUNT = 6
MIN_PEER_SECONDS = 0.02


def sample_log_gamma(sample_count, dim, rng):
    """Return log-gamma positions, their scores and a kernel length scale."""
    x = np.log(rng.gamma(5, size=(sample_count, dim)))
    return x, 5 - np.exp(x), float(np.sqrt(0.44 * dim))


def compute_log_gamma_score(x):
    return 5 - jnp.exp(x)


def generate_sizes(rng):
    """Return the fixed sizes, plus log-uniform ones that the peers finish in about 30 s."""
    random_sizes = []
    while len(random_sizes) < RANDOM_SIZE_COUNT:
        sample_count, dim, thinned_count = np.exp(
            rng.uniform(*np.log([[1e3, 1, 20], [1e6, 1e3, 1e3]]))
        ).astype(int)
        if sample_count * dim <= 1e8 and 2e6 < sample_count * (dim + 8) * thinned_count < 4e9:
            random_sizes.append((int(sample_count), int(dim), int(thinned_count)))
    return FIXED_SIZES + random_sizes


def make_greedy_peers(x, score, length_scale, thinned_count):
    """Return a closure for each peer's greedy thinning, keyed by package name."""
    peers = {
        "stein-thinning": partial(
            reference_thin, x, score, thinned_count, False, str(length_scale**2)
        ),
        "goodpoints": partial(GoodpointsAdapter(x, score, length_scale).thin_greedy, thinned_count),
    }
    # On the CPU, coreax allocates several arrays of draws × thinned draws × dims elements.
    if x.size * thinned_count < 1.5e8 or jax.default_backend() != "cpu":
        peers["coreax"] = make_coreax_thinning(
            x, compute_log_gamma_score, thinned_count, length_scale
        )
    return peers


def report_selection(rng, _data):
    rows = {}
    is_same_selection = True
    for sample_count, dim, thinned_count in generate_sizes(rng):
        x, score, length_scale = sample_log_gamma(sample_count, dim, rng)
        thin_greedy = partial(core.thin, x, score, method="greedy", preconditioner=length_scale)
        # A short run shows which peers could be the fastest, and that all keep our draws.
        trial_results = {
            peer_name: measure_min_time(call, 0.1)
            for peer_name, call in make_greedy_peers(x, score, length_scale, 20).items()
        }
        is_same_selection &= all(
            sorted(indices) == sorted(thin_greedy(20)) for _, indices in trial_results.values()
        )
        peers = make_greedy_peers(x, score, length_scale, thinned_count)
        min_seconds = min(trial_results[name][0] for name in peers)
        full_results = {
            name: measure_min_time(peers[name], 0.5)
            for name in peers
            if trial_results[name][0] < 2.5 * min_seconds
        }
        peer_seconds, peer_indices = min(full_results.values(), key=lambda pair: pair[0])
        stein_seconds, indices = measure_min_time(partial(thin_greedy, thinned_count))
        is_same_selection &= sorted(indices) == sorted(peer_indices)
        with mock.patch.object(cpu_backend, "MIN_FLOAT32_DIM", np.inf):
            float64_seconds = measure_min_time(partial(thin_greedy, thinned_count), 0.5)[0]
        default_seconds = measure_min_time(partial(core.thin, x, score, thinned_count))[0]
        rows[f"{sample_count:,} × {dim}, keep {thinned_count}"] = {
            "fastest peer (s)": peer_seconds,
            "greedy (s)": stein_seconds,
            "ratio": peer_seconds / stein_seconds,
            "with no float32": peer_seconds / float64_seconds,
            "fraction of limit": estimate_min_selection_time(sample_count, dim, thinned_count)
            / stein_seconds,
            "default (s)": default_seconds,
            "default's ratio": peer_seconds / default_seconds,
            "kept > dims": thinned_count > dim,
        }
    table = print_table("Selection, set-up included", rows, mean=False)
    table = table[table["fastest peer (s)"] >= MIN_PEER_SECONDS].astype(float)
    greedy_ratios = table["ratio"]
    default_ratios = table["default's ratio"]
    report_target("all keep the same draws", is_same_selection)
    report_target(
        f"greedy 20× in geometric mean: {compute_geometric_mean(greedy_ratios):.3g}",
        compute_geometric_mean(greedy_ratios) >= 20,
    )
    report_target("greedy nowhere under 10×", greedy_ratios.min() >= 10)
    report_target(
        f"default 2× in geometric mean: {compute_geometric_mean(default_ratios):.3g}",
        compute_geometric_mean(default_ratios) >= 2,
    )
    default_ratios = default_ratios[table["kept > dims"] > 0]
    mean = compute_geometric_mean(default_ratios)
    report_target(f"default 4× in geometric mean if kept > dims: {mean:.3g}", mean >= 4)
    report_target("and nowhere slower", default_ratios.min() >= 1)


def report_regularized(rng, _data):
    """Compare with coreax, using the kernel density estimate that it uses as logp."""
    x = rng.standard_t(3, (2000, 3))
    peer = make_coreax_thinning(x, lambda x: -4 * x / (3 + x**2), 100, 1.5, regularize=True)
    options = {"logp": gaussian_kde(x.T).logpdf(x.T), "curvature": 4 * (x**2 - 3) / (3 + x**2) ** 2}
    indices = core.thin(
        x, -4 * x / (3 + x**2), 100, method="regularized", preconditioner=1.5, **options
    )
    report_target("regularized thinning keeps coreax's draws", np.array_equal(indices, peer()))


def report_discrepancy(rng, _data):
    rows = {}
    sample_count = 20_000
    differences = []
    for dim in (2, 10, int(rng.integers(20, 80))):
        x, score, length_scale = sample_log_gamma(sample_count, dim, rng)
        kernel = make_imq(x, str(length_scale**2))

        def compute_reference_ksd(sample_count, x=x, score=score, kernel=kernel):
            values = running_ksd(lambda i, j: kernel(x[i], x[j], score[i], score[j]), sample_count)
            return values[-1]

        stein_seconds, value = measure_min_time(
            partial(core.ksd, x, score, preconditioner=length_scale)
        )
        peers = [
            GoodpointsAdapter(x, score, length_scale).compute_ksd,
            make_coreax_ksd(x, compute_log_gamma_score, length_scale),
        ]
        results = [
            measure_min_time(peer, 0)
            for peer in (*peers, partial(compute_reference_ksd, sample_count))
        ]
        differences += [abs(peer_value / value - 1) for _, peer_value in results]
        peer_seconds = min(seconds for seconds, _ in results)
        rows[f"{dim} dims"] = {
            "fastest peer (s)": peer_seconds,
            "ours (s)": stein_seconds,
            "ratio": peer_seconds / stein_seconds,
        }
    table = print_table("The KSD of 20,000 draws", rows, mean=False)
    report_target("the same value to 1e-8", max(differences) < 1e-8)
    report_target("20 times faster", table["ratio"].min() >= 20)


def report_compression(rng, _data):
    thinning_rows = {}
    weight_rows = {}
    for sample_count, dim, thinned_count in [
        *FIXED_SIZES[:2],
        (int(rng.integers(2000, 8000)), int(rng.integers(1, 40)), 64),
    ]:
        label = f"{sample_count:,} × {dim}, keep {thinned_count}"
        x, score, _ = sample_log_gamma(sample_count, dim, rng)
        peer = GoodpointsAdapter(x, score)
        peer_seconds, _ = measure_min_time(partial(peer.run_kernel_thinning, thinned_count))
        stein_seconds, _ = measure_min_time(partial(core.thin, x, score, thinned_count))
        thinning_rows[label] = {
            "goodpoints (s)": peer_seconds,
            "ours (s)": stein_seconds,
            "ratio": peer_seconds / stein_seconds,
        }
        ksd = partial(core.ksd, peer.x, peer.score, preconditioner=peer.length_scale)
        runs = [
            measure_min_time(partial(peer.compute_weights, thinned_count, method), 0)
            for method in ("sr", "lsr")
        ]
        stein_seconds, stein_weights = measure_min_time(
            partial(
                core.stein_weights,
                peer.x,
                peer.score,
                thinned_count,
                preconditioner=peer.length_scale,
            )
        )
        peer_seconds = min(seconds for seconds, _ in runs)
        weight_rows[label] = {
            "goodpoints (s)": peer_seconds,
            "ours (s)": stein_seconds,
            "ratio": peer_seconds / stein_seconds,
            "its KSD / ours": min(ksd(weights=peer_weights) for _, peer_weights in runs)
            / ksd(weights=stein_weights),
        }
    table = print_table("Stein kernel thinning beside default thinning", thinning_rows, mean=False)
    report_target("100 times faster", table["ratio"].min() >= 100)
    table = print_table(
        "Sparse weights, beside the best of goodpoints' two methods", weight_rows, mean=False
    )
    report_target("5 times faster", table["ratio"].min() >= 5)
    report_target("no larger a KSD", table["its KSD / ours"].min() >= 1)


def report_dense_weights(rng, _data):
    rows = {}
    for sample_count, dim in ((300, 1), (1000, 5), (2500, 3), (4000, 4), (100_000, 5)):
        x, score, length_scale = sample_log_gamma(sample_count, dim, rng)
        ksd = partial(core.ksd, x, score, preconditioner=length_scale / 2)
        seconds, weights = measure_min_time(
            partial(core.stein_weights, x, score, preconditioner=length_scale / 2), 0
        )
        weighted_ksd = ksd(weights=weights)
        min_ksd = compute_min_ksd(x, score, length_scale / 2) if sample_count < 3000 else np.nan
        rows[f"{sample_count:,} × {dim}"] = {
            "seconds": seconds,
            "KSD of equal weights / ours": ksd() / weighted_ksd,
            "ours / exact": weighted_ksd / min_ksd,
        }
    table = print_table("Dense weights", rows, mean=False)
    report_target("within 5% of the exact minimum", table["ours / exact"].max() < 1.05)


def report_kernels(rng, _data):
    kernel_by_name = {name: name for name in ("imq", "gaussian", "rq", "matern")}
    kernel_by_name["(1 + r)^-1.5"] = lambda r: (1 + r) ** -1.5
    kernel_by_name["(1 + r)^-0.3"] = lambda r: (1 + r) ** -0.3
    rows = {}
    for dim in (4, 50):
        x, score, length_scale = sample_log_gamma(20_000, dim, rng)
        thin = partial(core.thin, x, score, 500, method="greedy", preconditioner=length_scale)
        rows[f"{dim} dims"] = {
            name: measure_min_time(partial(thin, kernel=kernel), 0.3)[0]
            for name, kernel in kernel_by_name.items()
        }
    print_table("Seconds to keep 500 of 20,000 draws, by kernel", rows, mean=False)


def report_device(rng, _data):
    """Time thinning on JAX's default device, with a small case if that is the CPU."""
    name = jax.devices()[0].device_kind
    sample_count, thinned_count = (10_000, 100) if name == "cpu" else (1_000_000, 1000)
    x, score, length_scale = sample_log_gamma(sample_count, 100, rng)
    options = {"method": "greedy", "preconditioner": length_scale, "backend": "jax"}
    stein_seconds, indices = measure_min_time(
        partial(core.thin, x, score, thinned_count, **options)
    )
    peers = make_greedy_peers(x, score, length_scale, thinned_count)
    results = {peer: measure_min_time(peers[peer]) for peer in ("goodpoints", "coreax")}
    rows = {
        peer: {"seconds": seconds, "over ours": seconds / stein_seconds}
        for peer, (seconds, _) in results.items()
    }
    table = print_table(
        f"Keeping {thinned_count} of {sample_count:,} × 100 on {name}, in {stein_seconds:.3g} s",
        rows,
        mean=False,
    )
    device_array = jnp.asarray(x)
    read_seconds = measure_min_time(
        lambda: jnp.vdot(device_array, device_array).block_until_ready()
    )[0]
    bandwidth_fraction = 2 * thinned_count * read_seconds / stein_seconds
    print(f"fraction of the device's measured bandwidth: {bandwidth_fraction:.2f}")
    report_target(
        "the same draws",
        all(sorted(peer_indices) == sorted(indices) for _, peer_indices in results.values()),
    )
    report_target("2 times faster", table["over ours"].min() >= 2)


PARTS = {
    "selection": report_selection,
    "regularized": report_regularized,
    "discrepancy": report_discrepancy,
    "compression": report_compression,
    "dense_weights": report_dense_weights,
    "kernels": report_kernels,
    "device": report_device,
}
