// Lines, bars and points, by plotly: their theme, their export, and the selection marked in them.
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

const themePlots = () => plots.forEach((drawn) => Plotly.relayout(drawn, pageTheme()));

function themed(layout, colours) {
  const copy = structuredClone(layout);
  for (const [path, value] of Object.entries(colours)) {
    const [first, second] = path.split(".");
    copy[first] = second ? { ...copy[first], [second]: value } : value;
  }
  return copy;
}

// Gives the plot and its export. It is made wide enough for every label, and scrolls if that is wider than the canvas.
async function plot(canvas, { data, layout }) {
  await parsed;
  runLibrary("plotly");
  const drawn = canvas.appendChild(element("div", {}));
  const labels = layout.xaxis?.ticktext ?? [];
  function fitted() {
    const step = 1.15 * widest(labels) + 8, room = canvas.clientWidth - 90;
    if (!labels.length) return { width: canvas.clientWidth };
    if (axisOf(labels).counts) {
      const thinned = (values) => values.filter((_, place) => place % Math.ceil(labels.length * step / room) === 0);
      return { width: canvas.clientWidth, "xaxis.tickangle": 0, "xaxis.tickvals": thinned(layout.xaxis.tickvals), "xaxis.ticktext": thinned(labels) };
    }
    const width = 90 + Math.max(room, 15 * labels.length), upright = labels.length * step < width - 90;
    drawn.style.zoom = isPrinting() ? canvas.clientWidth / width : ""; // paper does not scroll
    return { width, "xaxis.tickangle": upright ? 0 : -90, height: layout.height + (upright ? 0 : widest(labels)) };
  }
  plots.add(drawn);
  // plotly's own toolbar stays off: it has a button that uploads the chart.
  await Plotly.newPlot(drawn, data, themed(layout, { ...pageTheme(), ...fitted() }), { displayModeBar: false, showTips: false });
  onWidthChange(canvas, () => Plotly.relayout(drawn, fitted()));
  const onPaper = () => ({ data: drawn.data, layout: themed(drawn.layout, theme("#000", "#ddd", "#fff")) });
  const file = () => Plotly.toImage(onPaper(), { format: "svg", width: drawn.layout.width, height: drawn.layout.height });
  return [drawn, file];
}

const unescaped = (label) => String(label).replaceAll("&gt;", ">").replaceAll("&lt;", "<").replaceAll("&amp;", "&");

function marks(data) {
  const ring = (x, y) => ({
    type: "circle", xsizemode: "pixel", ysizemode: "pixel", xanchor: x, yanchor: y, x0: -8, x1: 8, y0: -8, y1: 8, line: { color: MARK, width: 3 },
  });
  return data.flatMap((trace) => [...trace.customdata ?? []].flatMap((label, place) => (
    namesIn(unescaped(label)).includes(selected) ? [ring(trace.x[place], trace.y[place])] : [])));
}

async function drawFigure(figure, view) {
  const canvas = figure.querySelector(".canvas");
  const [drawn, file] = await plot(canvas, view);
  figure.querySelector(".tools").append(...exportButtons(figure, file));
  drawn.on("plotly_click", ({ points: [point] }) => namesIn(unescaped(point.customdata)).slice(0, 1).forEach((name) => select(name, canvas)));
  await followSelection(() => {
    const shapes = [...view.layout.shapes ?? [], ...marks(drawn._fullData)]; // there, arrays that travelled as base64 are decoded
    return (shapes.length || drawn.layout.shapes?.length) && Plotly.relayout(drawn, { shapes });
  });
}
