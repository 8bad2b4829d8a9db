// A circuit as a graph, with a slider over its size that is tied to the faithfulness curve.
const STRONGEST = [25, 50, 100, 250];
const touches = (link) => link.from === selected || link.to === selected;

// Nodes are placed by all the circuit's `links`, so that none moves when other edges are `drawn`.
function circuitPicture(layers, links, drawn) {
  const [used, lit] = [links, drawn].map((edges) => new Set(["logits", ...edges.flatMap((link) => [link.from, link.to])]));
  const rows = layers.map((names) => names.filter((name) => used.has(name))).filter((names) => names.length);
  const half = 6 + widest([...used]) / 2;
  const width = Math.max(560, ...rows.map((names) => names.length * (2 * half + 8)));
  const gap = rows.length > 10 ? 38 : 64;
  const height = rows.length * gap;
  const places = new Map(rows.flatMap((names, row) => names.map((name, column) => {
    const stagger = row && row < rows.length - 1 ? [0, 0.22, -0.22][row % 3] : 0; // or straight edges would overlap
    const spacing = width / names.length;
    return [name, [spacing * (column + 0.5) + stagger * Math.min(spacing, 2 * (spacing - 2 * half)), height - gap * (row + 0.5)]];
  })));
  const largest = Math.max(...links.map((link) => Math.abs(link.effect ?? 0))) || 1;
  const focused = used.has(selected);
  const paths = drawn.toReversed().sort((a, b) => touches(a) - touches(b)).map((link) => {
    const { from, to, name, effect } = link, [[x0, y0], [x1, y1]] = [places.get(from), places.get(to)];
    return shape("path", {
      class: to === selected ? "input" : from === selected ? "output" : "",
      d: `M${x0},${y0 - 10} C${x0},${(y0 + y1) / 2} ${x1},${(y0 + y1) / 2} ${x1},${y1 + 10}`,
      fill: "none",
      stroke: effect < 0 ? "#d55e00" : "#2b8cc8",
      "stroke-width": (touches(link) ? 1.5 : 0.8) + 6 * Math.abs(effect ?? 0) / largest,
      opacity: !focused ? 0.6 : touches(link) ? 0.95 : 0.1,
    }, shape("title", {}, effect == null ? name : `${name}: ${brief(effect, 3)}`));
  });
  const neighbours = new Set(drawn.filter(touches).flatMap((link) => [link.from, link.to]));
  const boxes = [...places].map(([name, [x, y]]) => {
    const fill = name === selected ? "#ffd166" : HEAD.test(name) ? "#fff" : "#dfe3e9";
    const outline = neighbours.has(name) ? { stroke: MARK, "stroke-width": 2.5 } : { stroke: "#5b6675" };
    return shape("g", { opacity: lit.has(name) ? 1 : 0.4, ...selectable.has(name) && { role: "button", tabindex: 0, "data-name": name } },
      shape("rect", { x: x - half, y: y - 10, width: 2 * half, height: 20, rx: 5, fill, ...outline }),
      shape("text", { x, y: y + 4, "text-anchor": "middle", fill: "#1c2430" }, name));
  });
  return picture(width, height, ...paths, ...boxes);
}

function describeCircuit({ size, count, faithfulness }, links, strongest, scored) {
  const [inputs, outputs] = ["to", "from"].map((end) => links.filter((link) => link[end] === selected).length);
  return [
    `${size} edges, ${count} of them on a path to the logits: faithfulness ${faithfulness.toFixed(3)}.`,
    strongest < count && `The ${scored ? "strongest" : "first"} ${strongest} are drawn, and ${count - strongest} are not; nodes that only those reach are faint.`,
    links.length < count && `Nodes that only edges past the first ${links.length} reach are left out.`,
    inputs + outputs && `${selected} is drawn with its ${counted(inputs, "input")}, from below, and its ${counted(outputs, "output")}.`,
  ].filter(Boolean).join(" ");
}

async function drawDiagram(figure, view) {
  const [graph, canvas] = ["graph", "curve"].map((className) => element("div", { className }));
  const slider = element("input", { type: "range", max: view.steps.length - 1, ariaLabel: "Circuit size", hidden: view.steps.length < 2 });
  const limit = element("select", { ariaLabel: "Edges drawn" }, ...STRONGEST.map((count) => new Option(`draw ${count} edges`, count, false, count === 50)));
  const readout = element("p", { className: "readout", ariaLive: "polite" });
  const tools = figure.querySelector(".tools");
  let curve = null;
  slider.value = view.chosen;
  figure.querySelector(".canvas").before(slider, readout);
  figure.querySelector(".canvas").append(graph);
  tools.append(limit, ...exportButtons(figure, (format) => fileOf(graph.firstChild, format)));
  graph.onclick = graph.onkeydown = ({ key, target }) => {
    const name = target.closest("[data-name]")?.dataset.name;
    if (name && ["Enter", undefined].includes(key)) select(name, graph);
  };

  function update() {
    const step = view.steps[slider.value], links = step.links.map((link) => view.links[link]);
    const focus = graph.contains(document.activeElement) && document.activeElement.dataset.name;
    graph.replaceChildren(circuitPicture(view.layers, links, links.filter((link, rank) => rank < limit.value || touches(link))));
    if (focus) graph.querySelector(`[data-name="${focus}"]`)?.focus({ preventScroll: true });
    readout.textContent = slider.ariaValueText = describeCircuit(step, links, Math.min(limit.value, links.length), links[0]?.effect != null);
    const line = { type: "line", x0: step.size, x1: step.size, yref: "paper", y0: 0, y1: 1, line: { color: MARK } };
    return curve && Plotly.relayout(curve, { shapes: [line] });
  }

  if (view.curve) {
    graph.after(canvas);
    const [drawn, file] = await plot(canvas, view.curve);
    tools.append("curve", ...exportButtons(figure, file));
    (curve = drawn).on("plotly_click", ({ points: [{ x }] }) => {
      slider.value = Math.max(0, view.steps.findIndex((step) => step.size === x));
      update();
    });
  }
  slider.oninput = limit.onchange = update;
  return followSelection(update);
}
