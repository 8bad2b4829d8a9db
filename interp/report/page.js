// Draws each view when it comes near the screen. Users' text reaches the page only as textContent or escaped.
(() => {
  "use strict";
  const views = JSON.parse(document.getElementById("views").textContent);
  const plots = new Set();

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  const button = (text, onclick) => element("button", { type: "button", onclick }, text);
  const fileName = (figure) => figure.querySelector("h3").textContent.replace(/\W+/g, "-").toLowerCase();

  function download(name, href) {
    element("a", { download: name, href }).click();
  }

  // Figures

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

  function drawFigure(figure, view) {
    const canvas = figure.querySelector(".canvas");
    figure.querySelector(".tools").append(...exportButtons(figure, canvas));
    return plot(canvas, view);
  }

  // Attention

  function patternsOf(panel) {
    const bytes = Uint8Array.from(atob(panel.pattern), (character) => character.charCodeAt(0));
    const weights = new Uint16Array(bytes.buffer);
    const [queries, keys] = [panel.queries.length, panel.keys.length];
    return (head) => panel.queries.map((_, query) => {
      const start = (head * queries + query) * keys;
      return Array.from(weights.subarray(start, start + keys), (weight) => Math.round(weight / 6.5535) / 1e4);
    });
  }

  function tokenAxis(tokens, text) {
    const escaped = (token) => token.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
    const tickvals = [...tokens.keys()].filter((place) => place % Math.ceil(tokens.length / 40) === 0);
    const ticktext = tickvals.map((place) => escaped(tokens[place]));
    return { title: { text, standoff: 8 }, tickmode: "array", tickvals, ticktext, automargin: true, showgrid: false, zeroline: false };
  }

  async function drawHead(canvas, panel, head, readout) {
    const z = patternsOf(panel)(head);
    const colorbar = { title: { text: "attention", side: "right" }, thickness: 12, outlinewidth: 0 };
    const colorscale = [[0, "#f7fbff"], [0.5, "#6baed6"], [1, "#08306b"]];
    await plot(canvas, {
      data: [{ type: "heatmap", z, zmin: 0, zmax: 1, colorscale, colorbar, hoverinfo: "none" }],
      layout: {
        height: Math.min(700, Math.max(300, 150 + 24 * panel.queries.length)),
        margin: { l: 50, r: 16, t: 12, b: 44 },
        xaxis: tokenAxis(panel.keys, "key (attended to)"),
        yaxis: { ...tokenAxis(panel.queries, "query"), autorange: "reversed" },
      },
    });
    canvas.on("plotly_hover", ({ points: [{ x, y }] }) => {
      readout.textContent = `${panel.queries[y]} (${y}) \u2192 ${panel.keys[x]} (${x}): ${z[y][x]}`;
    });
  }

  function drawOverview(canvas, panel, id) {
    canvas.append(element("div", { id, className: "overview" }));
    const pattern = patternsOf(panel);
    CircuitsVis.render(id, CircuitsVis.AttentionHeads, {
      attention: panel.heads.map((_, head) => pattern(head)),
      attentionHeadNames: panel.heads,
      tokens: panel.keys,
      maskUpperTri: panel.causal,
    });
  }

  function drawAttention(figure, view) {
    const canvas = figure.querySelector(".canvas");
    const [example, group, head] = ["Example", "Heads", "Show"].map((name) => element("select", { ariaLabel: name }));
    const exports = element("span", { className: "tools" }, ...exportButtons(figure, canvas));
    const readout = element("p", { className: "caption readout" });
    figure.querySelector(".tools").append(example, group, head, exports);
    figure.append(readout);

    function offer(select, names) {
      const [kept, distinct] = [select.value, [...new Set(names)]];
      select.replaceChildren(...distinct.map((name) => new Option(name, name)));
      if (distinct.includes(kept)) select.value = kept;
      select.hidden = distinct.length < 2 && select !== head;
    }

    function update() {
      offer(example, view.panels.map((panel) => panel.example));
      const panels = view.panels.filter((panel) => panel.example === example.value);
      offer(group, panels.map((panel) => panel.group));
      const panel = panels.find((candidate) => candidate.group === group.value);
      offer(head, [...(panel.overview ? ["side by side"] : []), ...panel.heads]);
      const chosen = panel.heads.indexOf(head.value);
      plots.delete(canvas);
      Plotly.purge(canvas);
      canvas.replaceChildren();
      exports.style.display = chosen < 0 ? "none" : "";
      readout.textContent = "\u00a0";
      return chosen < 0 ? drawOverview(canvas, panel, `overview-${figure.dataset.view}`) : drawHead(canvas, panel, chosen, readout);
    }

    for (const select of [example, group, head]) select.onchange = update;
    return update();
  }

  // Tables

  function drawTable(figure, view) {
    const body = figure.querySelector("tbody");
    const headers = [...figure.querySelectorAll("th")];
    const collator = new Intl.Collator("en", { numeric: true });
    headers.forEach((header, column) => header.replaceChildren(button(header.textContent, () => {
      const numeric = header.classList.contains("number");
      const descending = header.ariaSort ? header.ariaSort === "ascending" : numeric;
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = descending ? "descending" : "ascending";
      const value = (row) => Number(row.cells[column].dataset.value ?? -Number.MAX_VALUE);
      const compare = (a, b) => numeric ? value(a) - value(b) : collator.compare(a.cells[column].textContent, b.cells[column].textContent);
      body.append(...[...body.rows].sort((a, b) => descending ? compare(b, a) : compare(a, b)));
    })));
    figure.querySelector(".tools").append(button("CSV", () => {
      download(`${fileName(figure)}.csv`, URL.createObjectURL(new Blob([view.csv], { type: "text/csv" })));
    }));
  }

  const drawers = { figure: drawFigure, attention: drawAttention, table: drawTable };
  const started = new Set();

  async function draw(figure) {
    if (started.has(figure)) return;
    started.add(figure);
    await drawers[figure.classList[0]](figure, views[figure.dataset.view]);
    figure.dataset.drawn = "";
  }

  const figures = [...document.querySelectorAll("figure[data-view]")];
  const observer = new IntersectionObserver(
    (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
    { rootMargin: "300px" },
  );
  for (const figure of figures) figure.classList.contains("table") ? draw(figure) : observer.observe(figure);
  addEventListener("beforeprint", () => figures.forEach(draw));
  matchMedia("(prefers-color-scheme: dark)").onchange = () => plots.forEach((canvas) => Plotly.relayout(canvas, pageTheme()));
})();
