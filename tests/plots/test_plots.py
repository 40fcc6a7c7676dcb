"""Test what the plots draw on the recording backend "none", and that each backend renders it."""

import copy
import functools
import io
import json
from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from arviz_base import rc_context
from arviz_base.labels import IdxLabeller, MapLabeller
from arviz_plots import PlotCollection, PlotMatrix, add_lines
from hypothesis import given
from hypothesis import strategies as st

import pymc_stein
from pymc_stein import (
    SteinError,
    plot_geweke,
    plot_ksd,
    plot_marginals,
    plot_thinned_pair,
    plot_thinned_trace,
    plot_zvcv,
)
from pymc_stein.plots.common.elements import ElementSelection, count_elements
from tests.support.helpers import (
    assert_same_groups,
    copy_groups,
    get_groups,
    make_container,
    make_dataset,
    make_idata,
)

PLOTS_WITH_ELEMENT_LABELS = [plot_thinned_pair, plot_thinned_trace, plot_zvcv, plot_geweke]
PLOTS = [*PLOTS_WITH_ELEMENT_LABELS, plot_ksd]
MARKUP_LABELS = ("$5 or $6_", "<b>a</b> & b", r"$$x$$ \(y\)")
HTML_ESCAPED_LABEL = "&lt;b&gt;a&lt;/b&gt; &amp; b"
LONG_NAME = "a_rather_long_name_for_the_contribution_of_each_channel"


@functools.cache
def build_processed_idata(item_labels):
    """Build draws of a scalar and a vector, with their scores, thinned draws and ZVCV estimates.

    The draws are exact, except that the first 30 of ``mu`` in chain 1 are shifted by 30.
    """
    with pm.Model(coords={"item": item_labels}) as model:
        pm.Logistic("mu")
        pm.Normal("beta", dims="item")
    rng = np.random.default_rng(0)
    mu = rng.logistic(size=1200)
    mu[300:330] += 30
    idata = make_idata({"mu": mu, "beta": rng.normal(size=(1200, len(item_labels)))}, model)
    pymc_stein.compute_scores(idata, model)
    pm.stein_thin(idata, draws=40)
    pm.zvcv(idata, order=1)
    return idata


@pytest.fixture
def processed_idata():
    return copy.deepcopy(build_processed_idata(("a", "b")))


def record_plot(plot, *args, **options):
    """Call ``plot`` on the backend "none", which records each artist as a dict."""
    return plot(*args, backend="none", **options)


def get_artists(collection, function, **properties):
    """Return the artists that the backend's ``function`` drew with the given ``properties``."""
    node = collection.viz["plot"]
    arrays = node.data_vars.values() if isinstance(node, xr.DataTree) else [node]
    panels = [panel for array in arrays for panel in array.values.ravel()]
    expected = {"function": function, **properties}
    return [
        artist
        for panel in panels
        for artist in panel
        if all(artist.get(key) == value for key, value in expected.items())
    ]


def get_labels(collection):
    """Return the titles, the axis labels and then the y tick labels of every panel."""
    labels = []
    for function in ("title", "xlabel", "ylabel"):
        labels += [artist["string"] for artist in get_artists(collection, function)]
    for ticks in get_artists(collection, "yticks"):
        labels += ticks["labels"]
    return labels


def get_legend_labels(collection):
    return [entry.label for entry in collection.viz["legend"]["key"].item()["entries"]]


def get_legend_note(collection):
    return collection.viz["legend"]["key"].item()["note"]


def drop_group(idata, name):
    groups = {key: group for key, group in get_groups(idata).items() if key != name}
    return make_container(**groups)


def replace_posterior(idata, posterior):
    return make_container(**get_groups(idata) | {"posterior": posterior})


def test_pair_plot_shows_all_draws_and_thinned_draws(processed_idata):
    matrix = record_plot(plot_thinned_pair, processed_idata)
    assert isinstance(matrix, PlotMatrix)
    for visual, group in (("draws", "posterior"), ("thinned", "thinned_posterior")):
        markers = matrix.viz[visual].values[2, 0]
        np.testing.assert_array_equal(markers["x"], processed_idata[group]["mu"].values.ravel())
        np.testing.assert_array_equal(
            markers["y"], processed_idata[group]["beta"].values[..., 1].ravel()
        )
    assert get_legend_labels(matrix) == ["all 1,200 draws", "40 kept"]
    assert get_legend_note(matrix) == ""

    full_histogram = matrix.viz["draws_marginal"].values[0, 0]
    thinned_histogram = matrix.viz["thinned_marginal"].values[0, 0]
    edges = full_histogram["x"]
    np.testing.assert_array_equal(thinned_histogram["x"], edges)
    assert np.trapezoid(full_histogram["y_top"], edges) == pytest.approx(1)
    assert np.trapezoid(thinned_histogram["y"], edges) == pytest.approx(1)
    # Thinning excludes the shifted draws.
    assert thinned_histogram["y"][edges > 20].max() == 0
    assert full_histogram["y_top"][edges > 20].max() > 0


def test_pair_plot_filters_thinned_draws_by_source_chain(processed_idata):
    expected_count = int((processed_idata.thinned_posterior["source_chain"] == 1).sum())
    matrix = record_plot(plot_thinned_pair, processed_idata, coords={"chain": 1})
    assert get_legend_labels(matrix) == ["all 300 draws", f"{expected_count} kept"]


def test_pair_plot_gives_each_integer_one_bin(rng):
    with pm.Model() as model:
        pm.Bernoulli("z", 0.3)
    idata = make_idata({"z": rng.binomial(1, 0.3, 800)})
    pm.stein_thin(idata, model, 50)
    histogram = record_plot(plot_thinned_pair, idata).viz["thinned_marginal"].item()
    assert np.unique(histogram["x"]).tolist() == [-0.5, 0.5, 1.5]
    assert histogram["y"][-2] == pytest.approx(idata.thinned_posterior["z"].mean().item())


def test_trace_plot_marks_thinned_draws_and_burn_in(processed_idata):
    collection = record_plot(plot_thinned_trace, processed_idata)
    thinned = processed_idata.thinned_posterior
    for chain in range(4):
        markers = collection.get_viz("thinned", "beta", chain=chain, item="b")
        indices = np.unique(thinned["source_draw"].values[thinned["source_chain"].values == chain])
        np.testing.assert_array_equal(markers["x"], indices)
        np.testing.assert_array_equal(
            markers["y"], processed_idata.posterior["beta"][chain, indices, 1]
        )
    burn_in_count = pymc_stein.burn_in(processed_idata)
    assert burn_in_count >= 30
    spans = [(span["xmin"], span["xmax"]) for span in get_artists(collection, "vspan")]
    assert spans == [(-0.5, burn_in_count - 0.5)] * 3
    assert get_legend_labels(collection)[-1] == f"burn-in ({burn_in_count} draws)"


def test_trace_plot_legend_reports_missing_model(processed_idata):
    collection = record_plot(plot_thinned_trace, drop_group(processed_idata, "stein_scores"))
    assert "without the model" in get_legend_labels(collection)[-1]
    assert 29 < get_artists(collection, "vspan")[0]["xmax"] < 45


def test_plots_support_warmup_and_other_groups(idata, model):
    pm.stein_thin(idata, model, 40, include_warmup=True)
    collection = record_plot(plot_thinned_trace, idata, model)
    assert set(collection.data) == {"beta", "sigma"}
    source_draws = set(idata.thinned_posterior["source_draw"].values)
    marked_draws = {x for markers in get_artists(collection, "scatter") for x in markers["x"]}
    assert marked_draws == source_draws
    assert get_artists(collection, "line")[0]["x"][0] == -300
    assert -300 < min(source_draws) < 0
    for plot in (plot_thinned_pair, plot_thinned_trace, plot_geweke):
        assert "lp" in get_labels(record_plot(plot, idata, group="sample_stats", var_names="lp"))
    ksd = record_plot(plot_ksd, idata, model, [40], include_warmup=True).data["ksd"]
    expected = pymc_stein.ksd(idata, model, group="thinned_posterior")
    assert ksd.sel(selection="thinned").item() == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"method": "greedy", "preconditioner": "med"}], ids=str)
def test_ksd_plot_matches_stein_thin_at_each_size(processed_idata, options):
    line = record_plot(plot_ksd, processed_idata, draws=[60, 15], **options).get_viz(
        "thinned", "ksd"
    )
    assert line["x"].tolist() == [15, 60]
    for thinned_count, ksd in zip(line["x"], line["y"], strict=True):
        pm.stein_thin(processed_idata, draws=thinned_count, **options)
        assert ksd == pytest.approx(pymc_stein.ksd(processed_idata, group="thinned_posterior"))


def test_ksd_plot_strided_curve_ends_at_ksd_of_all_draws(rng):
    with pm.Model() as model:
        pm.Normal("x")
    idata = make_idata({"x": rng.normal(size=160).clip(-3, 3)})
    line = record_plot(plot_ksd, idata, model).get_viz("strided", "ksd")
    assert line["x"].tolist() == [10, 20, 50, 100, 160]
    assert line["y"][0] > line["y"][-1]
    assert line["y"][-1] == pytest.approx(pymc_stein.ksd(idata, model))


def test_ksd_plot_errors_match_stein_thin_with_or_without_scores(processed_idata, rng):
    with pm.Model() as discrete_model:
        pm.Poisson("z", 3)
    discrete_idata = make_idata({"z": rng.poisson(3, 400)})
    for idata, model in ((processed_idata, None), (discrete_idata, discrete_model)):
        curves = record_plot(plot_ksd, idata, model, [10, 40]).data
        errors = curves.sel(selection="thinned", draws=40)
        attrs = pm.stein_thin(idata, model, 40).posterior.attrs
        for name in ("mean_error", "sd_error"):
            assert errors[name].item() == pytest.approx(attrs[f"largest_{name}"])
        assert ("ksd" in errors) == (model is not discrete_model)


def test_zvcv_plot_shows_estimates_and_intervals(processed_idata):
    estimate = pm.zvcv(processed_idata, order=1)
    table = estimate.summary()
    for source in (processed_idata, estimate):
        # At this level, the half-width of an interval is one MCSE.
        collection = record_plot(plot_zvcv, source, standardize=False, ci_prob=0.6827)
        assert get_labels(collection)[-3:] == list(table.index)
        for visual, prefix in (("zvcv", ""), ("plain", "plain_")):
            means = collection.get_viz(visual, "zvcv")["x"]
            np.testing.assert_array_equal(means, table[f"{prefix}mean"])
            lower, upper, _ = collection.get_viz(f"{visual}_interval", "zvcv")["x"].reshape(-1, 3).T
            np.testing.assert_allclose((upper - lower) / 2, table[f"{prefix}mcse"], rtol=1e-3)
        reductions = collection.get_viz("reduction", "zvcv")["x"]
        np.testing.assert_array_equal(reductions, table["variance_reduction"])
    standardized = record_plot(plot_zvcv, processed_idata).get_viz("plain", "zvcv")["x"]
    expected = (table["plain_mean"] - table["mean"]) / table["plain_mcse"]
    np.testing.assert_allclose(standardized, expected)


def test_zvcv_plot_handles_zero_and_infinite_mcse(processed_idata, rng):
    mu = processed_idata.posterior["mu"]
    fn = {"constant": xr.ones_like(mu) * 2, "cauchy": mu.copy(data=rng.standard_cauchy(mu.shape))}
    collection = record_plot(plot_zvcv, pm.zvcv(processed_idata, fn=fn))
    mcse_strings = [text["string"].split()[-1] for text in get_artists(collection, "text")]
    assert mcse_strings == ["0", "inf"]
    assert all(np.isfinite(markers["x"]).all() for markers in get_artists(collection, "scatter"))


def test_geweke_plot_matches_geweke_on_remaining_draws(processed_idata):
    collection = record_plot(plot_geweke, processed_idata, first=0.2)
    line = collection.get_viz("z", "mu", chain=1)
    assert line["x"][0] == 0
    assert line["x"][-1] == 150
    posterior = get_groups(processed_idata)["posterior"]
    for start, z_score in zip(line["x"][::10], line["y"][::10], strict=True):
        remaining = make_container(posterior=posterior.isel(draw=slice(start, None)))
        assert z_score == pytest.approx(pymc_stein.geweke(remaining, first=0.2)["mu"][1].item())
    assert line["y"][0] > 10
    assert np.abs(line["y"][5:]).max() < 3
    assert get_artists(collection, "hspan")[0]["ymax"] == pytest.approx(1.96, abs=1e-3)


@pytest.mark.slow
def test_plots_limit_element_count_and_report_it():
    idata = copy.deepcopy(build_processed_idata(tuple(range(100, 299))))
    assert get_legend_note(record_plot(plot_thinned_pair, idata)) == "6 of 200 elements"
    assert get_legend_note(record_plot(plot_thinned_trace, idata)) == "12 of 200 elements"
    with rc_context({"plot.max_subplots": 14}):
        collection = record_plot(plot_thinned_trace, idata, var_names="beta")
        assert get_legend_note(collection) == "14 of 199 elements"
    for var_names, row_count in ((None, 30), ("beta", 199)):
        collection = record_plot(plot_zvcv, idata, var_names=var_names)
        assert len(collection.get_viz("zvcv", "zvcv")["x"]) == row_count
        assert len(get_artists(collection, "yticks")[0]["labels"]) == row_count
        reports_truncation = get_legend_note(collection).endswith("the first 30 of 200 elements")
        assert reports_truncation == (var_names is None)
    # The Geweke plot selects the elements with the largest |z|.
    idata.posterior["beta"][2, :30, 150] += 3
    collection = record_plot(plot_geweke, idata, labeller=IdxLabeller())
    assert {"mu", "beta[150]"} < set(get_labels(collection))


@given(st.lists(st.sets(st.sampled_from("abc")), min_size=1, max_size=8), st.integers(1, 30))
def test_element_selection_respects_limit_and_preserves_values(dims_by_variable, max_count):
    dim_sizes = {"a": 1, "b": 4, "c": 7}
    rng = np.random.default_rng(0)
    data = xr.Dataset(
        {
            f"v{index}": (sorted(dims), rng.normal(size=[dim_sizes[dim] for dim in sorted(dims)]))
            for index, dims in enumerate(dims_by_variable)
        }
    )
    elements = ElementSelection.from_dataset(data, None, None, None)
    displayed = elements.limit_count(max_count).displayed
    assert min(max_count, len(data)) <= count_elements(displayed) <= max_count
    if count_elements(data) <= max_count:
        assert count_elements(displayed) == count_elements(data)
    for name, values in displayed.items():
        np.testing.assert_array_equal(values, data[name].sel(values.coords))


@pytest.mark.parametrize("plot", PLOTS)
def test_plots_apply_visuals_and_leave_idata_unchanged(processed_idata, plot):
    original_groups = copy_groups(processed_idata)
    visual = {plot_zvcv: "zvcv", plot_geweke: "z"}.get(plot, "thinned")
    collection = record_plot(
        plot, processed_idata, visuals={visual: {"color": "red"}, "xlabel": False}
    )
    assert isinstance(collection, PlotCollection)
    assert_same_groups(processed_idata, original_groups)
    red_markers = get_artists(collection, "scatter", facecolor="red")
    red_lines = get_artists(collection, "line", color="red")
    assert red_markers or red_lines
    assert not get_artists(collection, "xlabel")
    assert (
        plot(processed_idata, plot_collection=collection, visuals={"legend": False}) is collection
    )
    assert get_artists(collection, "xlabel")
    assert visual not in record_plot(plot, processed_idata, visuals={visual: False}).viz


@pytest.mark.parametrize("plot", PLOTS)
def test_plots_reject_unknown_visuals_and_backends(processed_idata, plot):
    with pytest.raises(SteinError, match="no visual 'dots'"):
        record_plot(plot, processed_idata, visuals={"dots": False})
    with pytest.raises(SteinError, match="backend='svg'"):
        plot(processed_idata, backend="svg")


@pytest.mark.parametrize("plot", PLOTS_WITH_ELEMENT_LABELS)
def test_arviz_keywords_select_and_label_elements(processed_idata, plot):
    labeller = MapLabeller({"beta": "slope"}, coord_map={"item": {"b": "second"}})
    options = {"var_names": "^be", "filter_vars": "regex", "coords": {"item": "b"}}
    collection = record_plot(plot, processed_idata, labeller=labeller, **options)
    # The pair plot puts the coordinate on a new line instead of in brackets.
    labels = " ".join(get_labels(collection)).replace("\n", "[")
    assert "slope[second" in labels
    assert "slope[a" not in labels
    assert "mu" not in labels
    for invalid in ({"var_names": "gamma"}, {"coords": {"item": ["z"]}}, {"coords": {"row": 0}}):
        with pytest.raises(SteinError, match="var_names"):
            record_plot(plot, processed_idata, **invalid)


def test_arviz_add_lines_draws_on_requested_panel(processed_idata):
    collection = record_plot(plot_thinned_trace, processed_idata)
    add_lines(collection, {"mu": 1.5}, orientation="horizontal")
    assert list(collection.viz["ref_line"].data_vars) == ["mu"]
    line = collection.viz["ref_line"]["mu"].item()
    assert line["y"] == 1.5
    assert collection.get_target("mu", {})[-1] is line


@pytest.mark.parametrize("plot", [plot_thinned_trace, plot_geweke])
def test_chain_plots_support_custom_facets(processed_idata, plot):
    by_chain = record_plot(
        plot, processed_idata, var_names="mu", cols=["__variable__", "chain"], col_wrap=4
    )
    assert by_chain.viz["plot"]["mu"].size == 4
    assert len(get_artists(by_chain, "line")) == 4
    assert "mu, chain 3" in get_labels(by_chain)
    collection = PlotCollection.wrap(by_chain.data, cols=["__variable__"], backend="none")
    plot(processed_idata, var_names="mu", plot_collection=collection)
    assert len(get_artists(collection, "line")) == 4
    with pytest.raises(SteinError, match="not faceted by 'item'"):
        record_plot(plot, processed_idata, cols=["__variable__"])


def test_pair_plot_maps_color_to_chain(processed_idata):
    matrix = record_plot(plot_thinned_pair, processed_idata, aes={"color": ["chain"]})
    colors = {markers["facecolor"] for markers in get_artists(matrix, "scatter", alpha=0.25)}
    assert len(colors) == 4


@pytest.mark.parametrize("plot", [plot_thinned_pair, plot_thinned_trace, plot_geweke])
@pytest.mark.parametrize("labels", [["x", "x"], pd.to_datetime(["2020", "2021"]), [0.5, 1.5]])
def test_plots_are_invariant_to_dim_order_and_coord_labels(processed_idata, plot, labels):
    posterior = (
        get_groups(processed_idata)["posterior"].isel(draw=slice(None, None, -1)).transpose()
    )
    rearranged = replace_posterior(processed_idata, posterior.assign_coords(item=labels))
    actual = record_plot(plot, rearranged)
    expected = record_plot(plot, processed_idata)
    for function in ("line", "scatter"):
        np.testing.assert_equal(get_artists(actual, function), get_artists(expected, function))


@pytest.mark.parametrize("plot", PLOTS)
def test_plots_accept_string_chain_and_draw_labels(processed_idata, plot):
    coords = {"chain": list("wxyz"), "draw": [f"step {index}" for index in range(300)]}
    posterior = get_groups(processed_idata)["posterior"].assign_coords(coords)
    relabeled = replace_posterior(processed_idata, posterior)
    pm.stein_thin(relabeled, draws=40)
    actual = get_artists(record_plot(plot, relabeled), "line")
    expected = get_artists(record_plot(plot, processed_idata), "line")
    np.testing.assert_equal(actual, expected)


def test_plots_reject_missing_or_stale_results(processed_idata):
    posterior = get_groups(processed_idata)["posterior"]
    modified = replace_posterior(processed_idata, posterior + 1)
    for plot, hint in ((plot_thinned_pair, "stein_thin"), (plot_zvcv, "zvcv")):
        with pytest.raises(SteinError, match=hint):
            record_plot(plot, modified)
    with pytest.raises(SteinError, match="only the thinned draws"):
        record_plot(plot_thinned_trace, pymc_stein.thinned(processed_idata))
    with pytest.raises(SteinError, match="no thinned draws for group='prior'"):
        record_plot(plot_thinned_pair, processed_idata, group="prior")
    relabeled = replace_posterior(processed_idata, posterior.assign_coords(chain=[1, 2, 3, 4]))
    with pytest.raises(SteinError, match="thin again"):
        record_plot(plot_thinned_trace, relabeled)


def test_plots_reject_invalid_arguments(processed_idata):
    for draws in ([10, 5000], [], [2.5]):
        with pytest.raises(SteinError, match="list of integers"):
            record_plot(plot_ksd, processed_idata, draws=draws)
    with pytest.raises(SteinError, match="ci_prob"):
        record_plot(plot_zvcv, processed_idata, ci_prob=95)
    with pytest.raises(SteinError, match="Sample more"):
        record_plot(plot_geweke, make_container(posterior=make_dataset({"x": np.arange(200.0)})))


@pytest.fixture
def long_name_fit(rng):
    """Draws and a model with long names, and Deterministics that precede the free variable.

    ``fixed`` and ``weekly[0]`` are constant.
    """
    coords = {"channel": ["paid search in the northern region", "television"]}
    with pm.Model(coords=coords) as model:
        pm.Deterministic("fixed", pm.math.constant(2.0))
        pm.Deterministic("weekly", np.arange(100) * pm.Normal(LONG_NAME, dims="channel")[0])
    free_values = rng.normal(size=(800, 2))
    draws = {
        "fixed": np.full(800, 2.0),
        "weekly": np.arange(100) * free_values[:, :1],
        LONG_NAME: free_values,
    }
    return make_idata(draws, model), model


def test_tables_and_plots_list_free_variables_first(long_name_fit):
    idata, model = long_name_fit
    assert str(pm.zvcv(idata, model)).splitlines()[3].startswith(LONG_NAME)
    assert pymc_stein.summary(idata, model).index[0].startswith(LONG_NAME)
    assert record_plot(plot_zvcv, idata).data["row"].values[0].startswith(LONG_NAME)
    for collection in (record_plot(plot_geweke, idata), record_plot(plot_marginals, idata, model)):
        assert next(iter(collection.data)) == LONG_NAME
        assert collection.data[LONG_NAME].sizes["channel"] == 2


def test_geweke_plot_omits_constant_elements(long_name_fit):
    idata, _ = long_name_fit
    collection = record_plot(
        plot_geweke, idata, var_names=["fixed", "weekly"], coords={"weekly_dim_0": [0, 5]}
    )
    assert [title["string"] for title in get_artists(collection, "title")] == ["weekly[5]"]


@pytest.mark.parametrize("plot", PLOTS_WITH_ELEMENT_LABELS)
def test_long_labels_do_not_overlap(long_name_fit, plot):
    idata, model = long_name_fit
    pm.stein_thin(idata, model, 20)
    pm.zvcv(idata, model)
    figure = plot(idata, backend="matplotlib").get_viz("figure")
    figure.canvas.draw()
    labels = []
    for axes in figure.axes:
        labels += [axes.title, axes.xaxis.label, axes.yaxis.label]
    if plot is plot_zvcv:
        labels += figure.axes[0].get_yticklabels()
    boxes = [label.get_window_extent() for label in labels if label.get_text()]
    plt.close(figure)
    assert len(boxes) >= 3
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))


@pytest.mark.parametrize("plot", PLOTS)
def test_matplotlib_renders_names_as_literal_text(plot):
    figure = plot(build_processed_idata(MARKUP_LABELS), backend="matplotlib").get_viz("figure")
    svg = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    plt.close(figure)
    for label in (MARKUP_LABELS[0], HTML_ESCAPED_LABEL, MARKUP_LABELS[2]):
        assert (label in svg.getvalue()) == (plot in PLOTS_WITH_ELEMENT_LABELS)


def test_labeller_markup_is_not_escaped():
    labeller = MapLabeller({"beta": r"$\beta$"})
    idata = build_processed_idata(MARKUP_LABELS)
    collection = plot_geweke(idata, backend="matplotlib", labeller=labeller)
    title = collection.get_viz("title", "beta", item=MARKUP_LABELS[0]).get_text()
    plt.close(collection.get_viz("figure"))
    assert title == r"$\beta$[\$5 or \$6_]"


@pytest.mark.parametrize("plot", PLOTS)
def test_plotly_figure_has_flat_arrays_and_escaped_names(plot):
    figure = plot(build_processed_idata(MARKUP_LABELS), backend="plotly").get_viz("figure")
    assert {np.ndim(trace.x) for trace in figure.data} == {1}
    layout = json.dumps(json.loads(figure.to_json())["layout"])
    assert "$" not in layout
    assert "<b>" not in layout
    assert (HTML_ESCAPED_LABEL in layout) == (plot in PLOTS_WITH_ELEMENT_LABELS)


@pytest.mark.slow
@pytest.mark.parametrize("plot", PLOTS)
def test_bokeh_figure_is_valid_and_has_no_tex_delimiters(plot, caplog):
    from bokeh.embed import json_item

    figure = plot(build_processed_idata(MARKUP_LABELS), backend="bokeh").get_viz("figure")
    document = json.dumps(json_item(figure))
    assert not [record for record in caplog.records if record.name.startswith("bokeh")]
    assert "$$" not in document
    assert "\\\\(" not in document
    assert (MARKUP_LABELS[1] in document) == (plot in PLOTS_WITH_ELEMENT_LABELS)
