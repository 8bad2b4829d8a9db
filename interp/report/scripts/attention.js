// Attention patterns: one head as a heat map, or a few short ones side by side.
const BLUES = [[0, [247, 251, 255]], [0.5, [107, 174, 214]], [1, [8, 48, 107]]];
const SIDE_BY_SIDE = "side by side";
let weights;

async function unpackPatterns() {
  const stream = new Blob([bytesOf(patterns.weights)]).stream().pipeThrough(new DecompressionStream("deflate"));
  weights = new Uint16Array(await new Response(stream).arrayBuffer());
}

function attentionMap(panel, head) {
  const start = panel.starts[panel.heads.indexOf(head)];
  return {
    z: Float32Array.from(weights.subarray(start, start + panel.queries.length * panel.keys.length), (weight) => weight / patterns.unit),
    x: panel.keys, y: panel.queries, xTitle: "key (attended to)", yTitle: "query", title: `attention of ${head}`,
    low: 0, high: 1, scale: BLUES, square: true,
    describe: (query, key) => `${panel.queries[query]} (${query}) \u2192 ${panel.keys[key]} (${key})`,
  };
}

// It takes a while to start, so it is run only when it is first needed.
function startCircuitsVis() {
  if (!window.CircuitsVis) document.body.append(element("script", {}, document.getElementById("circuitsvis-source").textContent));
}

function drawOverview(canvas, panel, id) {
  startCircuitsVis();
  canvas.replaceChildren(element("div", { id, className: "overview" }));
  const rows = ({ z, x, y }) => y.map((_, row) => Array.from(z.subarray(row * x.length, (row + 1) * x.length)));
  CircuitsVis.render(id, CircuitsVis.AttentionHeads, {
    attention: panel.heads.map((head) => rows(attentionMap(panel, head))),
    attentionHeadNames: panel.heads,
    tokens: panel.keys,
    maskUpperTri: panel.causal,
  });
}

// circuitsvis has no export, so the same heads are laid out again.
function overviewPicture(panel) {
  const parts = panel.heads.map((head) => heatmapPicture(attentionMap(panel, head), 380));
  const [width, height] = ["width", "height"].map((side) => Number(parts[0].getAttribute(side)));
  const placed = parts.map((part, place) => shape("g", { transform: `translate(${width * (place % 3)},${height * Math.floor(place / 3)})` }, part));
  return picture(width * Math.min(3, parts.length), height * Math.ceil(parts.length / 3), ...placed);
}

function offer(menu, names, wanted = menu.value) {
  const distinct = [...new Set(names)];
  menu.replaceChildren(...distinct.map((name) => new Option(name, name)));
  if (distinct.includes(wanted)) menu.value = wanted;
}

function drawAttention(figure, view) {
  const canvas = figure.querySelector(".canvas"), show = heatmapIn(canvas);
  const [example, head] = ["Example", "Head"].map((name) => element("select", { ariaLabel: name }));
  const together = element("input", { type: "checkbox" }), option = element("label", {}, together, ` ${SIDE_BY_SIDE}`);
  const panel = () => view.panels.find((each) => each.example === example.value && each.heads.includes(head.value));
  const file = (format) => fileOf(canvas.querySelector(".overview") ? overviewPicture(panel()) : canvas.firstChild, format);
  figure.querySelector(".tools").append(example, head, option, ...exportButtons(figure, file));
  offer(head, view.panels.flatMap((each) => each.heads).sort(byName), view.first);

  function update() {
    offer(example, view.panels.filter((each) => each.heads.includes(head.value)).map((each) => each.example));
    example.hidden = example.length < 2;
    option.hidden = !panel().overview;
    if (!together.checked || option.hidden) return show(attentionMap(panel(), head.value));
    show(null);
    drawOverview(canvas, panel(), `overview-${figure.dataset.view}`);
  }

  example.onchange = together.onchange = update;
  head.onchange = () => head.value === selected ? update() : select(head.value, head);
  followSelection((name) => {
    const held = view.panels.some((each) => each.heads.includes(name));
    if (held) head.value = name;
    if (held || !canvas.hasChildNodes()) update();
  });
  canvas.style.minHeight = "";
}
