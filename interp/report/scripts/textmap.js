// A heat map with words in its cells, such as the logit lens. It is as wide as they need, and scrolls under its row labels.
const TEXT_ROW = 29, TEXT_COLUMN = [44, 104];

function fitted(text, room) {
  if (ruler.measureText(text).width <= room) return text;
  const letters = [...text].slice(0, 40);
  while (letters.length > 1 && ruler.measureText(`${letters.join("")}\u2026`).width > room) letters.pop();
  return `${letters.join("")}\u2026`;
}

// `map` is as for `heatmapPicture`, with `texts`: for each cell, its `main` line, a `minor` one, and how it is `described`.
function textMapPicture(map) {
  const { main, minor } = map.texts, [columns, rows] = [map.x.length, map.y.length];
  const [left, top] = [Math.ceil(widest(map.y)) + 10, 70], bottom = top + TEXT_ROW * rows;
  const needed = (column) => widest([map.x[column], ...main.map((row) => row[column])]) + 8;
  const widths = map.x.map((_, column) => Math.ceil(Math.min(TEXT_COLUMN[1], Math.max(TEXT_COLUMN[0], needed(column)))));
  const starts = widths.reduce((found, width) => [...found, found.at(-1) + width], [left]);
  const centred = (column, y, text, attributes) => shape("text", { x: starts[column] + widths[column] / 2, y, ...attributes }, fitted(text, widths[column] - 4));
  const cells = shape("g", { class: "cells", "text-anchor": "middle" });
  map.z.forEach((value, cell) => {
    const [row, column] = [Math.floor(cell / columns), cell % columns], y = top + TEXT_ROW * row;
    const colour = colourAt(map.scale, (value - map.low) / (map.high - map.low)), dark = colour[1] < 140;
    cells.append(
      shape("rect", { x: starts[column], y, width: widths[column] - 1, height: TEXT_ROW - 1, fill: `rgb(${colour})` }),
      centred(column, y + 12, main[row][column], { fill: dark ? "#fff" : "#000" }),
      centred(column, y + 24, minor[row][column], { fill: dark ? "#fff" : "#222b36", "font-size": 9.5 }));
  });
  const labels = (y) => map.x.map((text, column) => centred(column, y, text, {}));
  // The page's style gives the backing its colour, so that an exported file has none.
  const fixed = shape("g", { class: "fixed" },
    shape("rect", { class: "backing", y: top - 18, width: left - 1, height: bottom - top + 36, fill: "none" }),
    legendOf(map, 20, 130),
    shape("text", { x: 2, y: 44 }, `${map.yTitle} (down); ${map.xTitle} (across)`),
    shape("g", { class: "y-labels", "text-anchor": "end" }, ...map.y.map((text, row) => shape("text", { x: left - 5, y: top + TEXT_ROW * row + 18 }, text))));
  const drawn = picture(Math.max(starts.at(-1) + 2, 280), bottom + 20, cells,
    shape("g", { class: "x-labels", "text-anchor": "middle" }, ...labels(top - 5), ...labels(bottom + 13)), fixed);
  drawn.cellAt = ({ clientX, clientY }) => {
    const corner = drawn.getBoundingClientRect(), x = clientX - corner.left;
    const [column, row] = [starts.findIndex((start) => start > x) - 1, Math.floor((clientY - corner.top - top) / TEXT_ROW)];
    return column >= 0 && x >= left + drawn.parentNode.scrollLeft && row >= 0 && row < rows ? row * columns + column : null;
  };
  return drawn;
}

function drawTextMap(figure, view) {
  const canvas = figure.querySelector(".canvas"), tip = document.getElementById("tip");
  const map = { ...view, z: new Float32Array(bytesOf(view.z).buffer) }, drawn = textMapPicture(map);
  figure.querySelector(".tools").append(...exportButtons(figure, () => fileOf(textMapPicture(map))));
  canvas.replaceChildren(drawn);
  canvas.style.minHeight = "";
  canvas.onpointermove = canvas.onpointerdown = (event) => {
    const cell = drawn.cellAt(event);
    if (tip.hidden = cell === null) return;
    const [row, column] = [Math.floor(cell / map.x.length), cell % map.x.length];
    tip.textContent = `${map.y[row]} at ${map.x[column]}\n${map.texts.described[row][column]}`;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${event.clientY - tip.offsetHeight - 10}px`;
  };
  canvas.onpointerleave = () => tip.hidden = true;
  canvas.onscroll = () => drawn.lastChild.setAttribute("transform", `translate(${canvas.scrollLeft})`);
  // The last position is the one that predicts, so it is the one to open on.
  const toEnd = () => canvas.scrollLeft = canvas.scrollWidth;
  onWidthChange(canvas, toEnd);
  toEnd();
}
