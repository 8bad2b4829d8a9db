// plotly figures: their theme, their export, and the selected head marked in them.
const plots = new Set();

function theme(ink, rule, paper) {
  return {
    "font.color": ink, paper_bgcolor: paper, plot_bgcolor: paper,
    "xaxis.gridcolor": rule, "yaxis.gridcolor": rule, "xaxis.zerolinecolor": rule, "yaxis.zerolinecolor": rule,
  };
}

function pageTheme() {
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  return theme(colour("--ink"), colour("--rule"), colour("--card"));
}

function themed(layout, colours) {
  const copy = structuredClone(layout);
  for (const [path, value] of Object.entries(colours)) {
    const [first, second] = path.split(".");
    copy[first] = second ? { ...copy[first], [second]: value } : value;
  }
  return copy;
}

// plotly's own toolbar stays off: it has a button that uploads the chart.
function plot(canvas, { data, layout }) {
  plots.add(canvas);
  return Plotly.newPlot(canvas, data, themed(layout, pageTheme()), { displayModeBar: false, responsive: true, showTips: false });
}

function exportButtons(figure, canvas) {
  return ["svg", "png"].map((format) => button(format.toUpperCase(), async () => {
    const onPaper = { data: canvas.data, layout: themed(canvas.layout, theme("#000", "#ddd", "#fff")) };
    const size = { width: canvas.clientWidth, height: canvas.layout.height, scale: format === "png" ? 3 : 1 };
    download(`${fileName(figure)}.${format}`, await Plotly.toImage(onPaper, { format, ...size }));
  }));
}

function marks(data, head) {
  const line = { color: "#e69f00", width: 3 };
  const box = (x, y) => ({ type: "rect", x0: x - 0.5, x1: x + 0.5, y0: y - 0.5, y1: y + 0.5, line });
  const ring = (x, y) => ({
    type: "circle", xsizemode: "pixel", ysizemode: "pixel", xanchor: x, yanchor: y, x0: -8, x1: 8, y0: -8, y1: 8, line,
  });
  const places = (names) => [...names.keys()].filter((place) => head && headOf(names[place]) === head);
  return data.filter((trace) => trace.customdata).flatMap((trace) => trace.type === "heatmap"
    ? trace.customdata.flatMap((row, y) => places(row).map((x) => box(x, y)))
    : places(trace.customdata).map((place) => ring(trace.x[place], trace.y[place])));
}

async function drawFigure(figure, view) {
  const canvas = figure.querySelector(".canvas");
  figure.querySelector(".tools").append(...exportButtons(figure, canvas));
  await plot(canvas, view);
  if (!view.data.some((trace) => trace.customdata?.flat().some(headOf))) return;
  canvas.on("plotly_click", ({ points: [point] }) => headOf(point.customdata) && select(headOf(point.customdata)));
  await followSelection((head) => {
    // In _fullData, arrays that travelled as base64 are decoded.
    const shapes = [...view.layout.shapes ?? [], ...marks(canvas._fullData, head)];
    return (shapes.length || canvas.layout.shapes?.length) && Plotly.relayout(canvas, { shapes });
  });
}

function clear(canvas) {
  plots.delete(canvas);
  Plotly.purge(canvas);
  canvas.replaceChildren();
}
