// One prompt's graph: a column for each position, a row for each layer, and the answer on top.
const SUPPORTS = "#2b8cc8", OPPOSES = "#d55e00";
const INPUTS_DRAWN = [1, 2, 4, 8], OF_ANSWER = 4, OF_SELECTED = 8, LISTED = 5, NEEDED = 0.25;
const NUMBERED = { across: 34, down: 34, radius: 10, fewestSlots: 3, numbered: true };
const COMPACT = { across: 19, down: 20, radius: 8, fewestSlots: 1, numbered: false };
const BARE_COLUMN = 13, WIDEST_COLUMN = 90;
const shortened = (text, most) => [...text].length > most ? `${[...text].slice(0, most - 1).join("")}\u2026` : text;
const distinct = (values) => [...new Set(values)].sort((a, b) => a - b);

// How many neurons stand side by side in each column. The widest wraps onto more lines until all fit the room.
function graphColumns(nodes, style, room) {
  const columns = distinct(nodes.map((node) => node.column)).map((column) => {
    const own = nodes.filter((node) => node.column === column && node.kind === "neuron");
    const most = Math.max(0, ...own.map(({ row }) => own.filter((node) => node.row === row).length));
    return { column, most, slots: most };
  });
  const least = ({ slots }) => slots * style.across || BARE_COLUMN;
  const spare = () => room - columns.reduce((sum, column) => sum + least(column), 0);
  const widestColumn = () => columns.reduce((a, b) => b.slots > a.slots ? b : a);
  while (spare() < 0 && widestColumn().slots > style.fewestSlots) widestColumn().slots -= 1;
  const extra = Math.max(0, spare() / columns.length);
  return {
    fits: spare() >= 0,
    columns: columns.map((column) => ({ ...column, width: Math.max(least(column), Math.min(least(column) + extra, WIDEST_COLUMN)) })),
  };
}

function graphLayout(nodes, room) {
  const left = widest(nodes.map((node) => node.row_label)) + 8;
  const style = graphColumns(nodes, NUMBERED, room - left - 4).fits ? NUMBERED : COMPACT;
  const { columns } = graphColumns(nodes, style, room - left - 4);
  let right = left, bottom = 0;
  for (const column of columns) [column.left, right] = [right, right + column.width];
  const places = new Map();
  const rows = distinct(nodes.map((node) => node.row)).reverse().map((row) => {
    const own = nodes.filter((node) => node.row === row), top = bottom;
    let lines = 1;
    for (const column of columns) {
      const cell = own.filter((node) => node.column === column.column), slots = Math.max(1, column.slots);
      lines = Math.max(lines, Math.ceil(cell.length / slots));
      cell.forEach((node, place) => {
        const line = Math.floor(place / slots), beside = Math.min(slots, cell.length - line * slots);
        const x = column.left + column.width / 2 + style.across * (place % slots - (beside - 1) / 2);
        places.set(node.node, [x, top + 7 + style.radius + line * style.down]);
      });
    }
    bottom += lines * style.down + 10;
    return { top, height: bottom - top, label: own[0].row_label };
  });
  return { style, columns, rows, places, left, right, bottom };
}

// From 0 to 1: what hiding an embedding's token costs, beside the most that any does.
function needOf(node, nodes) {
  const most = Math.max(...nodes.filter((other) => other.kind === "embedding").map((other) => other.effect ?? 0));
  return node.effect > 0 ? node.effect / most : 0;
}

// The edges come strongest first. No neuron is left without an output, nor is an embedding that the answer needs.
function drawnEdges({ nodes, edges }, inputs, focus) {
  const into = (node) => edges.filter((edge) => edge.target === node.node), outOf = (node) => edges.filter((edge) => edge.source === node.node);
  return [...new Set(nodes.flatMap((node) => [
    ...into(node).slice(0, node.kind === "answer" ? OF_ANSWER * inputs : inputs),
    ...outOf(node).slice(0, node.kind === "neuron" || needOf(node, nodes) >= NEEDED ? 1 : 0),
    ...focus.has(node.node) ? [...into(node).slice(0, OF_SELECTED), ...outOf(node).slice(0, OF_SELECTED)] : [],
  ]))];
}

const edgeStroke = (weight, share) => ({ fill: "none", stroke: weight < 0 ? OPPOSES : SUPPORTS, "stroke-width": (0.4 + 5 * Math.sqrt(share)).toFixed(2) });

function embeddingMark(x, y, need) {
  const half = 3 + 3 * need;
  return shape("path", { d: `M${x - half},${y - half} h${2 * half} v${2 * half} h${-2 * half} z`, fill: need >= NEEDED ? "#0072b2" : "#7b8696" });
}

function neuronMark(x, y, radius, effect) {
  const colours = effect < 0 ? { class: "hollow", fill: "#fff", stroke: OPPOSES, "stroke-width": 2 } : { fill: "#0072b2", stroke: "#fff", "stroke-width": 1 };
  return shape("circle", { cx: x, cy: y, r: radius.toFixed(1), ...colours });
}

function graphKey(largest, radius, top, width) {
  const line = (weight) => (x, y) => shape("path", { d: `M${x - 8},${y} h16`, ...edgeStroke(weight, 0.15) });
  const entries = [
    [(x, y) => neuronMark(x, y, 5, 1), "supports the answer"],
    [(x, y) => neuronMark(x, y, 5, -1), "works against it"],
    [(x, y) => neuronMark(x, y, radius, 1), `an effect of ${brief(largest, 2)}`],
    [(x, y) => embeddingMark(x, y, 0), "embedding"],
    [(x, y) => embeddingMark(x, y, 1), "one whose token is most needed"],
    [line(1), "raises its target's input"],
    [line(-1), "lowers it; wider is a larger share"],
  ];
  let [x, y] = [2, top + 12];
  const parts = entries.flatMap(([mark, text]) => {
    const size = 36 + widest([text]);
    if (x + size - 12 > width) [x, y] = [2, y + 21];
    x += size;
    return [mark(x - size + 10, y), shape("text", { x: x - size + 24, y: y + 4 }, text)];
  });
  return [shape("g", { class: "key" }, ...parts), y + 14];
}

function neuronGraphPicture(view, room, inputs, focus) {
  const { style, columns, rows, places, left, right, bottom } = graphLayout(view.nodes, room);
  const width = Math.round(Math.max(right + 4, Math.min(room, 480)));
  const touched = (edge) => focus.has(edge.source) || focus.has(edge.target);
  const edges = drawnEdges(view, inputs, focus).sort((a, b) => touched(a) - touched(b) || a.share - b.share);
  const near = new Set([...focus, ...edges.filter(touched).flatMap((edge) => [edge.source, edge.target])]);
  const largest = Math.max(...view.nodes.filter((node) => node.kind === "neuron").map((node) => Math.abs(node.effect)));

  const bands = rows.flatMap(({ top, height, label }, place) => [
    shape("rect", { x: 0, y: top, width, height, fill: "#8c96a5", opacity: place % 2 ? 0.09 : 0 }),
    shape("text", { x: left - 6, y: top + 11 + style.radius, "text-anchor": "end" }, label),
  ]);
  const rules = columns.map((column) => shape("path", { d: `M${column.left},0 V${bottom}`, stroke: "#8c96a5", opacity: 0.18 }));
  const paths = edges.map((edge) => {
    const [[x0, y0], [x1, y1]] = [places.get(edge.source), places.get(edge.target)];
    const middle = (y0 + y1) / 2, bow = Math.abs(x1 - x0) < 8 ? Math.min(22, Math.max(0, y0 - y1 - 50) / 4) : 0; // past the nodes between
    return shape("path", {
      class: touched(edge) ? "edge touched" : "edge",
      d: `M${x0},${y0} C${x0 - bow},${middle} ${x1 - bow},${middle} ${x1},${y1}`,
      ...edgeStroke(edge.weight, edge.share),
      opacity: !focus.size ? 0.38 : touched(edge) ? 0.9 : 0.06,
    }, shape("title", {}, `${edge.source} to ${edge.target}: ${brief(edge.weight, 3)}`));
  });

  function marks(node, x, y) {
    const ring = (radius) => focus.has(node.node) ? [shape("circle", { cx: x, cy: y, r: radius + 3.5, fill: "none", stroke: MARK, "stroke-width": 3 })] : [];
    if (node.kind === "answer") {
      const label = shortened(node.label, 30), half = widest([label]) / 2 + 8, middle = Math.min(Math.max(x, left + half), width - half - 2);
      const outline = focus.has(node.node) ? { stroke: MARK, "stroke-width": 3 } : { stroke: "#5b6675" };
      return [shape("rect", { x: middle - half, y: y - 10, width: 2 * half, height: 20, rx: 5, fill: "#fff", ...outline }),
        shape("text", { x: middle, y: y + 4, "text-anchor": "middle", fill: "#1c2430" }, label)];
    }
    const across = node.kind === "neuron" ? style.across : BARE_COLUMN;
    const target = shape("rect", { x: x - across / 2, y: y - style.radius - 2, width: across, height: style.down, fill: "#fff", "fill-opacity": 0 });
    if (node.kind === "embedding") return [embeddingMark(x, y, needOf(node, view.nodes)), ...ring(6), target];
    const radius = Math.max(3, style.radius * Math.sqrt(Math.abs(node.effect) / largest));
    const number = style.numbered ? [shape("text", { x, y: y + radius + 11, "text-anchor": "middle", "font-size": 10 }, node.label)] : [];
    return [neuronMark(x, y, radius, node.effect), ...ring(radius), ...number, target];
  }
  const nodes = view.nodes.map((node) => shape("g", {
    role: "button", tabindex: 0, "aria-label": node.node, "data-node": node.node, ...node.kind === "neuron" && { "data-name": node.component },
    opacity: !focus.size || near.has(node.node) ? 1 : 0.35,
  }, shape("title", {}, node.note), ...marks(node, ...places.get(node.node))));

  const texts = columns.map(({ column }) => `${shortened(view.tokens[column], 16)} at ${view.nodes.find((node) => node.column === column).position}`);
  const level = columns.every((column, place) => widest([texts[place]]) < column.width - 4);
  const labels = columns.map((column, place) => shape("text", level
    ? { x: column.left + column.width / 2, y: bottom + 13, "text-anchor": "middle" }
    : { transform: `translate(${column.left + column.width / 2 + 4},${bottom + 4}) rotate(-90)`, "text-anchor": "end" }, texts[place]));
  const [key, height] = graphKey(largest, style.radius, bottom + 10 + (level ? LINE : widest(texts)), Math.min(width, room));
  return picture(width, Math.ceil(height), ...bands, ...rules, ...paths, ...nodes, shape("g", { class: "x-labels" }, ...labels), key);
}

function describeNodes({ nodes, edges }, focus, choose) {
  const listing = (title, end, own) => own.length ? [` ${title}: `, ...own.slice(0, LISTED).flatMap((edge, place) => (
    [place ? ", " : "", button(edge[end], () => choose(edge[end])), ` (${brief(edge.weight, 3)}, ${brief(100 * edge.share, 2)}%)`])), "."] : [];
  return nodes.filter((node) => focus.has(node.node)).map((node) => element("p", {}, node.note,
    ...listing("Strongest inputs, with weight and share", "source", edges.filter((edge) => edge.target === node.node)),
    ...listing("Strongest outputs", "target", edges.filter((edge) => edge.source === node.node))));
}

function drawNeuronGraph(figure, view) {
  const canvas = figure.querySelector(".canvas"), graph = element("div", { className: "graph" });
  const readout = element("div", { className: "readout", ariaLive: "polite" });
  const usual = canvas.clientWidth < 500 ? 1 : 2;
  const inputs = element("select", { ariaLabel: "Inputs drawn" }, ...INPUTS_DRAWN.map((count) => new Option(`draw ${counted(count, "input")} a neuron`, count, false, count === usual)));
  canvas.append(graph);
  canvas.after(readout);
  figure.querySelector(".tools").append(inputs, ...exportButtons(figure, () => fileOf(graph.firstChild)));
  view.edges.sort((a, b) => b.share - a.share);
  // The page selects a neuron, at one position or at all. An embedding or the answer is picked here alone.
  let picked = null;
  const isSelected = (node) => node.kind === "neuron" && node.component === selected && (selectedAt == null || selectedAt === String(node.position));

  function choose(name) {
    const node = view.nodes.find((each) => each.node === name);
    if (node.kind === "neuron") select(node.component, graph, String(node.position));
    picked = node.kind === "neuron" || picked === name ? null : name;
    update();
  }

  function update() {
    const focus = new Set(view.nodes.filter((node) => picked ? node.node === picked : isSelected(node)).map((node) => node.node));
    const active = graph.contains(document.activeElement) && document.activeElement.dataset.node;
    graph.replaceChildren(neuronGraphPicture(view, canvas.clientWidth, Number(inputs.value), focus));
    [...graph.querySelectorAll("[data-node]")].find((node) => node.dataset.node === active)?.focus({ preventScroll: true });
    const scrolls = graph.firstChild.width.baseVal.value > canvas.clientWidth ? " The graph scrolls sideways." : "";
    const hint = element("p", {}, `Each node is drawn with its strongest edges. Click one for more of them, and for its numbers.${scrolls}`);
    readout.replaceChildren(...focus.size ? describeNodes(view, focus, choose) : [hint]);
  }

  graph.onclick = graph.onkeydown = ({ key, target }) => {
    const name = target.closest("[data-node]")?.dataset.node;
    if (name && ["Enter", undefined].includes(key)) choose(name);
  };
  const unpick = () => (picked = null, update());
  addEventListener("keydown", ({ key }) => key === "Escape" && picked && unpick());
  inputs.onchange = update;
  onWidthChange(canvas, update);
  followSelection(unpick);
}
