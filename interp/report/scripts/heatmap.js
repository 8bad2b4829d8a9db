// Heat maps as plain SVG. They need no library, so a notebook can hold them, and every label is placed to be read.
const LINE = 13, LONGEST_LABEL = 22, MOST_LABELS = 160, MOST_RECTANGLES = 10000, NO_VALUE = [190, 195, 203];
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: "11px sans-serif" });
const widest = (labels) => labels.reduce((most, label) => Math.max(most, ruler.measureText(label).width), 0);

function wrapped(text, room) {
  const lines = [];
  for (const word of text.match(/\S{1,30}\s*/gu) ?? []) {
    if (lines.length && widest([lines.at(-1) + word]) <= room) lines.push(lines.pop() + word);
    else lines.push(word);
  }
  return lines.map((line) => line.trim());
}

// What a picture must say to stand alone goes at its foot.
function addNotes(drawn, notes) {
  const [width, height] = ["width", "height"].map((side) => Number(drawn.getAttribute(side)));
  const lines = notes.flatMap((note) => wrapped(note, width - 4));
  if (!lines.length) return drawn;
  drawn.prepend(shape("g", { class: "notes", opacity: 0.75 }, ...lines.map((line, place) => shape("text", { x: 2, y: height + LINE * (place + 1) }, line))));
  drawn.setAttribute("height", height + LINE * lines.length + 4);
  drawn.setAttribute("viewBox", `0 0 ${width} ${drawn.getAttribute("height")}`);
  return drawn;
}

function colourAt(scale, share) {
  const at = Math.min(1, Math.max(0, share));
  const above = Math.max(1, scale.findIndex(([stop]) => stop >= at));
  const [[from, low], [to, high]] = [scale[above - 1], scale[above]];
  return low.map((value, channel) => Math.round(value + (high[channel] - value) * (at - from) / (to - from)));
}

// Numbers may be thinned out, since those between can be inferred. Words may not, so the map grows and scrolls.
function axisOf(labels) {
  const cut = (label) => [...label].length > LONGEST_LABEL ? `${[...label].slice(0, LONGEST_LABEL - 1).join("")}\u2026` : label;
  const counts = labels.every((label, place) => /^-?\d*$/.test(label) && (!label || !place || +label > +labels[place - 1]));
  const texts = labels.map(cut);
  return { texts, counts, size: widest(texts), least: counts || labels.length > MOST_LABELS ? 0 : LINE };
}

function cellsOf(map, colour, [left, top, across, down]) {
  const columns = map.x.length;
  if (map.z.length <= MOST_RECTANGLES / (map.small ? 25 : 1)) {
    const gap = Math.min(across, down) > 14 ? 1 : 0;
    return shape("g", { class: "cells", "shape-rendering": "crispEdges" }, ...Array.from(map.z, (value, cell) => shape("rect", {
      x: (left + across * (cell % columns)).toFixed(2), y: (top + down * Math.floor(cell / columns)).toFixed(2),
      width: (across - gap).toFixed(2), height: (down - gap).toFixed(2), fill: `rgb(${colour(value)})`,
    })));
  }
  const sheet = element("canvas", { width: columns, height: map.y.length });
  const pixels = new ImageData(sheet.width, sheet.height);
  map.z.forEach((value, cell) => pixels.data.set([...colour(value), 255], 4 * cell));
  sheet.getContext("2d").putImageData(pixels, 0, 0);
  const box = { x: left, y: top, width: across * columns, height: down * map.y.length };
  return shape("image", { class: "cells", ...box, href: sheet.toDataURL(), preserveAspectRatio: "none", style: "image-rendering: pixelated" });
}

function legendOf(map, left, width) {
  const steps = Array.from({ length: 40 }, (_, step) => shape("rect", {
    x: left + step * width / 40, y: 17, width: width / 40 + 0.5, height: 8, fill: `rgb(${colourAt(map.scale, step / 39)})`,
  }));
  const end = (value, x, anchor) => shape("text", { x, y: 25, "text-anchor": anchor }, brief(value, 3));
  return shape("g", {}, shape("text", { x: 2, y: 11 }, map.title), ...steps, end(map.low, left - 4, "end"), end(map.high, left + width + 4, "start"));
}

// `map` has `z` by rows, the labels `x` and `y` and the notes of its `key`, and may have each cell's `names` and the cells that are `measured`.
function heatmapPicture(map, room) {
  const [x, y, columns, rows] = [axisOf(map.x), axisOf(map.y), map.x.length, map.y.length];
  const [left, top] = [24 + y.size, 36];
  const across = Math.max(x.least, Math.min(columns > 8 ? 56 : 84, (room - left - 8) / columns));
  const down = Math.max(y.least, Math.min(26, (map.square ? across * columns : 420) / rows));
  const upright = x.counts || x.size + 6 <= across;
  const bottom = top + down * rows, under = (upright ? LINE : x.size) + 6;
  const colour = (value) => Number.isNaN(value) ? NO_VALUE : colourAt(map.scale, (value - map.low) / (map.high - map.low));
  const ticks = (axis, every, at) => axis.texts.flatMap((text, place) => place % Math.ceil(every - 1e-9) ? [] : [shape("text", at(place + 0.5), text)]);
  const box = (cell, attributes) => shape("rect", {
    x: left + across * (cell % columns), y: top + down * Math.floor(cell / columns), width: across - 1, height: down - 1, fill: "none", ...attributes,
  });
  const written = across >= 40 && down >= 18 && map.z.length <= 64 && map.high >= 0.05;
  const values = [...written ? map.z.entries() : []].filter(([, value]) => !Number.isNaN(value)).map(([cell, value]) => shape("text", {
    x: left + across * (cell % columns + 0.5), y: top + down * (Math.floor(cell / columns) + 0.5) + 3, "text-anchor": "middle",
    fill: colour(value)[1] < 130 ? "#fff" : "#000",
  }, value.toFixed(2)));
  const width = Math.ceil(Math.max(left + across * columns + 8, widest([map.title, map.xTitle]) + 8, 260));
  const half = widest([map.xTitle]) / 2, middle = Math.min(Math.max(left + Math.min(across * columns, room - left) / 2, half + 2), width - half - 2);
  const drawn = picture(width, Math.ceil(Math.max(bottom + under + 20, widest([map.yTitle]) + top)),
    legendOf(map, 60, 130),
    shape("rect", { x: left, y: top, width: across * columns, height: down * rows, fill: "#fff" }),
    cellsOf(map, colour, [left, top, across, down]),
    ...values,
    ...(map.measured ?? []).map((cell) => box(cell, { stroke: "#222" })),
    shape("g", { class: "y-labels", "text-anchor": "end" }, ...ticks(y, LINE / down, (at) => ({ x: left - 4, y: top + down * at + 4 }))),
    shape("g", { class: "x-labels", "text-anchor": upright ? "middle" : "end" }, ...ticks(x, (upright ? x.size + 6 : LINE) / across, (at) => (
      upright ? { x: left + across * at, y: bottom + LINE } : { transform: `translate(${left + across * at + 4},${bottom + 4}) rotate(-90)` }))),
    shape("text", { x: middle, y: bottom + under + 14, "text-anchor": "middle" }, map.xTitle),
    shape("text", { transform: `translate(11,${top + Math.max(down * rows, widest([map.yTitle])) / 2}) rotate(-90)`, "text-anchor": "middle" }, map.yTitle),
    shape("g", { class: "marks" }));
  drawn.mark = () => drawn.lastChild.replaceChildren(...(map.names ?? []).flatMap((name, cell) => (
    namesIn(name).includes(selected) ? [box(cell, { stroke: MARK, "stroke-width": 3 })] : [])));
  drawn.cellAt = ({ clientX, clientY }) => {
    const corner = drawn.getBoundingClientRect();
    const [column, row] = [Math.floor((clientX - corner.left - left) / across), Math.floor((clientY - corner.top - top) / down)];
    return column >= 0 && column < columns && row >= 0 && row < rows ? row * columns + column : null;
  };
  drawn.mark();
  return addNotes(drawn, map.key);
}

function describeCell(map, cell) {
  const [row, column] = [Math.floor(cell / map.x.length), cell % map.x.length];
  const place = map.names?.[cell] || map.describe?.(row, column) || `${map.yTitle} ${map.y[row]}, ${map.xTitle} ${map.x[column]}`;
  if (Number.isNaN(map.z[cell])) return `${place}: no value`;
  return `${place}: ${brief(map.z[cell])}${map.estimated && !map.measured.includes(cell) ? " (estimate)" : ""}`;
}

// Gives `show(map)`. The canvas then follows its width and the selection, and names the cell under the pointer.
function heatmapIn(canvas) {
  const tip = document.getElementById("tip");
  let map = null;
  const cellAt = (event) => map ? canvas.firstChild.cellAt(event) : null;
  const show = (next) => (map = next) && canvas.replaceChildren(heatmapPicture(map, canvas.clientWidth));
  canvas.onpointermove = canvas.onpointerdown = (event) => {
    if (!map) return;
    const cell = cellAt(event);
    canvas.style.cursor = namesIn(map?.names?.[cell]).length ? "pointer" : "";
    if (tip.hidden = cell === null) return;
    tip.textContent = describeCell(map, cell);
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${event.clientY - 34}px`;
  };
  canvas.onpointerleave = () => tip.hidden = true;
  canvas.onclick = (event) => {
    const label = map?.names?.[cellAt(event)];
    namesIn(label).slice(0, 1).forEach((name) => select(name, canvas, positionIn(label)));
  };
  onWidthChange(canvas, () => show(map));
  followSelection(() => map && canvas.firstChild.mark());
  return show;
}

function drawMap(figure, view) {
  if (view.texts) return drawTextMap(figure, view);
  const canvas = figure.querySelector(".canvas");
  figure.querySelector(".tools").append(...exportButtons(figure, () => fileOf(canvas.firstChild)));
  heatmapIn(canvas)({ ...view, z: new Float32Array(bytesOf(view.z).buffer) });
  canvas.style.minHeight = "";
}
