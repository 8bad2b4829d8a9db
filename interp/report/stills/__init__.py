"""A plotly figure as a plain SVG picture, for viewers of notebooks that run no script.

plotly's own export needs a browser and takes seconds. This knows only what our figures use: lines, points, bars and
heat maps, with rectangles, lines and notes, on one pair of axes.
"""
