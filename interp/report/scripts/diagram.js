// A circuit as a graph, with a slider over its size that is tied to the faithfulness curve.
function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Colours are attributes, not styles, so that the exported file looks the same.
function circuitPicture(layers, links, head) {
  const used = new Set(["logits", ...links.flatMap((link) => [link.from, link.to])]);
  const rows = layers.map((names) => names.filter((name) => used.has(name))).filter((names) => names.length);
  const half = 8 + 3.4 * Math.max(...[...used].map((name) => name.length));
  const width = Math.max(560, ...rows.map((names) => names.length * (2 * half + 8)));
  const gap = rows.length > 10 ? 38 : 64;
  const height = rows.length * gap;
  const places = new Map(rows.flatMap((names, row) => names.map((name, column) => {
    const stagger = row && row < rows.length - 1 ? [0, 0.22, -0.22][row % 3] : 0; // or straight edges would overlap
    const spacing = width / names.length;
    return [name, [spacing * (column + 0.5) + stagger * Math.min(spacing, 2 * (spacing - 2 * half)), height - gap * (row + 0.5)]];
  })));
  const largest = Math.max(...links.map((link) => Math.abs(link.effect ?? 0))) || 1;
  const focused = used.has(head);
  const paths = links.toReversed().map(({ from, to, name, effect }) => {
    const [[x0, y0], [x1, y1]] = [places.get(from), places.get(to)];
    return shape("path", {
      d: `M${x0},${y0 - 10} C${x0},${(y0 + y1) / 2} ${x1},${(y0 + y1) / 2} ${x1},${y1 + 10}`,
      fill: "none",
      stroke: effect < 0 ? "#d55e00" : "#2b8cc8",
      "stroke-width": 0.8 + 6 * Math.abs(effect ?? 0) / largest,
      opacity: !focused ? 0.55 : from === head || to === head ? 0.95 : 0.12,
    }, shape("title", {}, effect == null ? name : `${name}: ${effect.toPrecision(3)}`));
  });
  const boxes = [...places].map(([name, [x, y]]) => {
    const fill = name === head ? "#ffd166" : headOf(name) ? "#fff" : "#dfe3e9";
    const box = shape("g", headOf(name) ? { role: "button", tabindex: 0, "data-head": name } : {},
      shape("rect", { x: x - half, y: y - 10, width: 2 * half, height: 20, rx: 5, fill, stroke: "#5b6675" }),
      shape("text", { x, y: y + 4, "text-anchor": "middle", "font-size": 11.5, "font-family": "sans-serif", fill: "#1c2430" }, name));
    if (headOf(name)) box.onclick = box.onkeydown = (event) => ["Enter", undefined].includes(event.key) && select(name);
    return box;
  });
  return shape("svg", { viewBox: `0 0 ${width} ${height}`, width, height }, ...paths, ...boxes);
}

async function exportPicture(picture, name, format) {
  let href = `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(picture))}`;
  if (format === "png") {
    const image = element("img", { src: href });
    await image.decode();
    const sheet = element("canvas", { width: 3 * image.width, height: 3 * image.height });
    sheet.getContext("2d").drawImage(image, 0, 0, sheet.width, sheet.height);
    href = sheet.toDataURL();
  }
  download(`${name}.${format}`, href);
}

async function drawDiagram(figure, view) {
  const [graph, curve] = ["graph", "curve"].map((className) => element("div", { className }));
  const slider = element("input", { type: "range", max: view.steps.length - 1, ariaLabel: "Circuit size", hidden: !view.curve });
  const readout = element("p", { className: "readout", ariaLive: "polite" });
  slider.value = view.chosen;
  figure.querySelector(".canvas").before(slider, readout);
  figure.querySelector(".canvas").append(graph);
  const tools = figure.querySelector(".tools");
  for (const format of ["svg", "png"]) tools.append(button(format.toUpperCase(), () => exportPicture(graph.firstChild, fileName(figure), format)));

  function update() {
    const { size, count, faithfulness, links } = view.steps[slider.value];
    const focus = graph.contains(document.activeElement) && document.activeElement.dataset.head;
    graph.replaceChildren(circuitPicture(view.layers, links.map((link) => view.links[link]), selectedHead()));
    if (focus) graph.querySelector(`[data-head="${focus}"]`)?.focus();
    const omitted = links.length < count ? ` Only the first ${links.length} are drawn.` : "";
    const colours = view.curve ? " Blue edges help, and orange ones work against the answer." : "";
    readout.textContent = slider.ariaValueText =
      `${size} edges, ${count} of them on a path to the logits: faithfulness ${faithfulness.toFixed(3)}.${omitted}${colours}`;
    const line = { type: "line", x0: size, x1: size, yref: "paper", y0: 0, y1: 1, line: { color: "#e69f00" } };
    return view.curve && Plotly.relayout(curve, { shapes: [line] });
  }

  if (view.curve) {
    graph.after(curve);
    tools.append("curve", ...exportButtons(figure, curve));
    await plot(curve, view.curve);
    curve.on("plotly_click", ({ points: [{ x }] }) => {
      slider.value = view.steps.findIndex((step) => step.size === x);
      update();
    });
  }
  slider.oninput = update;
  return followSelection(update);
}
