// Attention patterns: one head as a heat map, or a few short ones side by side.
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
  if (!window.CircuitsVis) { // it takes a while to start, so it is run only when it is first needed
    document.body.append(element("script", {}, document.getElementById("circuitsvis-source").textContent));
  }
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

  function offer(menu, names) {
    const [kept, distinct] = [menu.value, [...new Set(names)]];
    menu.replaceChildren(...distinct.map((name) => new Option(name, name)));
    if (distinct.includes(kept)) menu.value = kept;
    menu.hidden = distinct.length < 2 && menu !== head;
  }

  function update() {
    offer(example, view.panels.map((panel) => panel.example));
    const panels = view.panels.filter((panel) => panel.example === example.value);
    offer(group, panels.map((panel) => panel.group));
    const panel = panels.find((candidate) => candidate.group === group.value);
    const overview = panel.overview ? ["side by side"] : []; // slow to draw, so it comes first only for a few heads
    offer(head, panel.heads.length <= 6 ? [...overview, ...panel.heads] : [...panel.heads, ...overview]);
    const chosen = panel.heads.indexOf(head.value);
    clear(canvas);
    exports.style.display = chosen < 0 ? "none" : "";
    readout.textContent = "\u00a0";
    return chosen < 0 ? drawOverview(canvas, panel, `overview-${figure.dataset.view}`) : drawHead(canvas, panel, chosen, readout);
  }

  example.onchange = group.onchange = update;
  head.onchange = () => headOf(head.value) && head.value !== selectedHead() ? select(head.value) : update();
  return followSelection((chosen) => {
    const panel = view.panels.find((candidate) => candidate.heads.includes(chosen));
    if (!panel) return canvas.hasChildNodes() || update();
    offer(group, [panel.group]);
    offer(head, [chosen]);
    return update();
  });
}
