// A circuit as a graph, with a slider over its size that is tied to the faithfulness curve. diagram_layout.py places it.
const TOP_EDGES = [25, 50, 100, 250, 1000];
const KEY_LINE = 17;
const touches = (link) => link.from === selected || link.to === selected;
const stroked = ({ colour, width, dashed }) => ({ fill: "none", stroke: colour, "stroke-width": width, ...dashed && { "stroke-dasharray": "4 2.5" } });

// Up the sender's lane, turning only between rows.
function routeOf({ from, to, port }, { nodes, rows, node_width }, half) {
  const [[first, lane], [last, [end]]] = [nodes[from], nodes[to]];
  const across = [...lane.slice(0, last - first), end + port * node_width];
  return rows.slice(first, last).map((row, index) => {
    const [x0, x1, y0, y1] = [across[index], across[index + 1], row - half, rows[first + index + 1] + half];
    return `${index ? "L" : "M"}${x0},${y0} C${x0},${(y0 + y1) / 2} ${x1},${(y0 + y1) / 2} ${x1},${y1}`;
  }).join(" ");
}

// It is inside the picture, so that an exported file has it too.
function keyOf({ heading, key, note, count }, drawn, top) {
  const words = (x, line, text, more) => shape("text", { x, y: top + KEY_LINE * line + 4, ...more }, text);
  const samples = key.flatMap((entry, place) => [
    shape("line", { x1: 8 + 150 * place, x2: 32 + 150 * place, y1: top + KEY_LINE, y2: top + KEY_LINE, ...stroked(entry) }),
    words(38 + 150 * place, 1, entry.text),
  ]);
  const notes = note.split("\n").map((text, line) => words(8, 1 + (key.length > 0) + line, text));
  return shape("g", { class: "key" }, words(8, 0, drawn < count ? `${heading}; ${drawn} are drawn` : heading, { "font-weight": "bold" }), ...samples, ...notes);
}

// Nodes are placed by all the step's links, so that none moves when other edges are `drawn`.
function circuitPicture(step, drawn, nodeHeight) {
  const { layout, measure } = step, half = nodeHeight / 2;
  const lit = new Set(["logits", ...drawn.flatMap((link) => [link.from, link.to])]);
  const focused = selected in layout.nodes;
  const paths = drawn.toSorted((a, b) => touches(a) - touches(b) || b.dashed - a.dashed || a.width - b.width).map((link) => shape("path", {
    class: link.to === selected ? "input" : link.from === selected ? "output" : "",
    d: routeOf(link, layout, half),
    ...stroked({ ...link, width: link.width + 0.7 * touches(link) }),
    opacity: focused && !touches(link) ? 0.08 : 1,
  }, shape("title", {}, link[measure] == null ? link.name : `${link.name}: ${brief(link[measure], 3)}`)));
  const neighbours = new Set(drawn.filter(touches).flatMap((link) => [link.from, link.to]));
  const boxes = Object.entries(layout.nodes).map(([name, [row, [x]]]) => {
    const y = layout.rows[row], fill = name === selected ? "#ffd166" : HEAD.test(name) ? "#fff" : "#dfe3e9";
    const outline = neighbours.has(name) ? { stroke: MARK, "stroke-width": 2.5 } : { stroke: "#5b6675" };
    return shape("g", { class: "node", opacity: lit.has(name) ? 1 : 0.4, ...selectable.has(name) && { role: "button", tabindex: 0, "data-name": name } },
      shape("rect", { x: x - layout.node_width / 2, y: y - half, width: layout.node_width, height: nodeHeight, rx: 4, fill, ...outline }),
      shape("text", { x, y: y + 4, "text-anchor": "middle", fill: "#1c2430" }, name));
  });
  return picture(layout.width, layout.height + 5 * KEY_LINE, ...paths, ...boxes, keyOf(step, drawn.length, layout.height + KEY_LINE));
}

function describeCircuit(step, links, top) {
  const held = (end) => links.filter((link) => link[end] === selected).length;
  const inputs = step.inputs ? step.inputs[selected] ?? 0 : held("to"), outputs = step.outputs ? step.outputs[selected] ?? 0 : held("from");
  const drawn = held("to") + held("from"), uncounted = !step.inputs && links.length < step.count; // an older stored result
  return [
    `${step.heading}.`,
    top < step.count && `The ${links[0]?.effect == null ? "first" : "top"} ${top} are drawn; nodes that only the others reach are faint.`,
    links.length < step.count && `Nodes that only edges past the first ${links.length} reach are left out.`,
    inputs + outputs && `${selected} has ${uncounted ? "at least " : ""}${counted(inputs, "input")}, from below, and ${counted(outputs, "output")}.`,
    drawn < inputs + outputs && `Of those, ${drawn} are drawn.`,
  ].filter(Boolean).join(" ");
}

async function drawDiagram(figure, view) {
  const [graph, canvas] = ["graph", "curve"].map((className) => element("div", { className }));
  const slider = element("input", { type: "range", max: view.steps.length - 1, ariaLabel: "Circuit size", hidden: view.steps.length < 2 });
  const limit = element("select", { ariaLabel: "Edges drawn" }, ...TOP_EDGES.map((count) => new Option(`draw up to ${count} edges`, count, false, count === view.most)));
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
    const step = view.steps[slider.value];
    const links = step.lines.map(([colour, width, dashed], rank) => ({ ...view.links[step.links[rank]], colour, width, dashed }));
    const focus = graph.contains(document.activeElement) && document.activeElement.dataset.name;
    graph.replaceChildren(circuitPicture(step, links.filter((link, rank) => rank < limit.value || touches(link)), view.nodeHeight));
    if (focus) graph.querySelector(`[data-name="${focus}"]`)?.focus({ preventScroll: true });
    readout.textContent = slider.ariaValueText = describeCircuit(step, links, Math.min(limit.value, links.length));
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
