"""The page's drawing and the plotly figure are made from one description, and say the same."""

import base64

import numpy as np

from interp.report import figures, heat_maps

TITLES = {"x_title": "a<b", "y_title": "layer", "value_title": "effect"}


def test_both_drawings_have_the_same_cells_scale_and_outlines():
    values = [[1, -4, np.nan], [2, 0, 3]]
    estimated = [[True, False, False], [False, True, True]]
    view = figures.heatmap("Map", values, x=["<s>", "&", "&"], y=[0, 1], estimated=estimated, **TITLES)
    page = heat_maps.page_data(view)
    figure = heat_maps.to_plotly(view)
    np.testing.assert_array_equal(np.frombuffer(base64.b64decode(page["z"]), "<f4").reshape(2, 3), values)
    np.testing.assert_array_equal(figure.data[0].z, values)
    assert (page["low"], page["high"]) == (figure.data[0].zmin, figure.data[0].zmax) == (-4, 4)
    assert page["measured"] == [1, 3]
    assert [(box.y0, box.x0) for box in figure.layout.shapes] == [(-0.5, 0.5), (0.5, -0.5)]
    assert (page["x"], page["xTitle"]) == (["<s>", "&", "&"], "a<b")
    assert figure.layout.xaxis.ticktext == ("&lt;s&gt;", "&amp;", "&amp;")


def test_the_page_has_every_label_where_plotly_has_space_for_some():
    view = figures.heatmap("Map", np.ones((1, 100)), x=range(100), y=[0], signed=False, **TITLES)
    page = heat_maps.page_data(view)
    assert page["x"] == [str(column) for column in range(100)]
    assert (page["low"], page["measured"]) == (0, [])
    assert heat_maps.to_plotly(view).layout.xaxis.tickvals == tuple(range(0, 100, 3))
