// Running text, each token shaded by a number. One row is shown at a time: the one chosen, or those of the selection.
const TEXT_SIZE = 14, TEXT_LINE = 23, ROWS_COMPARED = 12;
const textRuler = Object.assign(document.createElement("canvas").getContext("2d"), { font: `${TEXT_SIZE}px sans-serif` });

function rowOf(view, row) {
  view.cells ??= new Float32Array(bytesOf(view.values).buffer);
  return view.cells.subarray(row * view.tokens.length, (row + 1) * view.tokens.length);
}

// Each token's box. A line ends at a newline, or before the word that would not fit.
function flowed(tokens, room) {
  const widths = tokens.map((token) => Math.max(5, textRuler.measureText(token).width + 2));
  const startsWord = (place) => /^[\s\u21b5]/.test(tokens[place]) || /[\s\u21b5]$/.test(tokens[place - 1]);
  let x = 0, line = 0;
  return widths.map((width, place) => {
    let word = width;
    for (let next = place + 1; startsWord(place) && next < tokens.length && !startsWord(next); next++) word += widths[next];
    if (x && (x + (word > room ? width : word) > room || tokens[place - 1].endsWith("\u21b5"))) [x, line] = [0, line + 1];
    x += width;
    return { x: x - width + 1, y: 34 + line * TEXT_LINE, width };
  });
}

function shadedPicture(view, row, room) {
  const [values, high, boxes] = [rowOf(view, row), view.limits[row], flowed(view.tokens, Math.max(240, room - 3))];
  const legend = { title: view.title, low: view.signed ? -high : 0, high, scale: view.scale };
  const outline = ({ x, y, width }, attributes) => shape("rect", { x, y, width: width - 0.5, height: TEXT_LINE - 3, rx: 2, ...attributes });
  const tokens = boxes.map((box, place) => {
    const colour = !Number.isNaN(values[place]) && colourAt(view.scale, (values[place] - legend.low) / (high - legend.low));
    const ink = colour ? { fill: colour[1] < 130 ? "#fff" : "#000" } : { opacity: 0.55 };
    return shape("g", { "data-place": place }, outline(box, { fill: colour ? `rgb(${colour})` : "transparent" }),
      shape("text", { x: box.x + 1, y: box.y + 15, "font-size": TEXT_SIZE, style: "white-space: pre", ...ink }, view.tokens[place]));
  });
  const marked = boxes[view.marks?.[row]];
  const width = Math.max(242, widest([view.title]) + 4, ...boxes.map((box) => box.x + box.width + 1));
  const drawn = picture(Math.ceil(width), boxes.at(-1).y + TEXT_LINE, legendOf(legend, 50, 130), ...tokens,
    ...marked ? [outline(marked, { fill: "none", stroke: MARK, "stroke-width": 2.5 })] : []);
  addNotes(drawn, view.labels?.length > 1 ? [view.labels[row]] : []);
  const tip = document.getElementById("tip");
  drawn.onpointermove = drawn.onpointerdown = ({ target, clientX, clientY }) => {
    const place = target.closest("[data-place]")?.dataset.place;
    if (tip.hidden = place === undefined) return;
    const value = Number.isNaN(values[place]) ? "no value" : brief(values[place]);
    tip.textContent = `${view.tokens[place].replaceAll(" ", "\u2423")} at ${place}: ${value}`;
    tip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${clientY - 34}px`;
  };
  drawn.onpointerleave = () => tip.hidden = true;
  return drawn;
}

// The selection's row at the position that was clicked, or else its first; -1 if it has none.
function selectedRow(view) {
  const clicked = view.names.findIndex((name, row) => name === selected && positionIn(view.labels[row]) === selectedAt);
  return clicked < 0 ? view.names.indexOf(selected) : clicked;
}

// A long text scrolls in its holder, so that the outlined token is in sight.
function showIn(holder, view, row, room) {
  holder.replaceChildren(shadedPicture(view, row, room));
  const y = holder.querySelector(`[data-place="${view.marks?.[row]}"] rect`)?.getAttribute("y");
  if (y) requestAnimationFrame(() => holder.scrollTop = y - holder.clientHeight + 3 * TEXT_LINE);
}

// For the account of the selection.
function selectedTexts(room) {
  return views.filter((view) => view.limits && view.names?.includes(selected)).flatMap((view) => {
    const [row, holder] = [selectedRow(view), element("div", { className: "text" })];
    showIn(holder, view, row, room);
    return [element("h3", {}, view.labels[row]), element("p", {}, view.notes?.[row] ?? ""), holder];
  });
}

// It opens on the row that is `shown`. circuitsvis reads tokens as HTML, and cannot draw NaN.
function drawCompared(holder, view, id, shown) {
  startCircuitsVis();
  const rows = [...new Set([shown, ...view.labels.keys()])].slice(0, view.names ? ROWS_COMPARED : undefined);
  const limit = Math.max(...rows.map((row) => view.limits[row]));
  holder.replaceChildren(element("div", { id, className: "overview" }));
  CircuitsVis.render(id, CircuitsVis.ColoredTokensMulti, {
    tokens: view.tokens.map((token) => element("span", {}, token).innerHTML.replace(/\u21b5$/, "$&\n")),
    values: view.tokens.map((_, place) => rows.map((row) => rowOf(view, row)[place] || 0)),
    labels: rows.map((row) => view.labels[row]),
    positiveBounds: rows.map(() => limit),
    negativeBounds: rows.map(() => -limit),
  });
}

function drawShaded(figure, view) {
  const [canvas, tools] = [".canvas", ".tools"].map((part) => figure.querySelector(part));
  const [note, compared] = [element("p", { className: "note", ariaLive: "polite" }), element("div", {})];
  const menu = element("select", { ariaLabel: "Row shown" }, ...view.labels.map((label, row) => new Option(label, row)));
  const choices = view.labels.map((label, row) => button(label, () => show(row)));
  let shown = 0;

  function show(row) {
    menu.value = shown = row;
    choices.forEach((choice, own) => choice.ariaPressed = own === row);
    note.textContent = view.notes?.[row] ?? "";
    showIn(canvas, view, row, canvas.clientWidth - 16);
  }

  if (view.names) tools.append(menu);
  else if (choices.length > 1) canvas.before(element("p", { className: "choices" }, ...choices));
  if (view.compare) {
    const toggle = element("input", { type: "checkbox" });
    toggle.onchange = () => toggle.checked ? drawCompared(compared, view, `compared-${figure.dataset.view}`, shown) : compared.replaceChildren();
    tools.append(element("label", {}, toggle, " compare"));
  }
  tools.append(...exportButtons(figure, () => fileOf(canvas.firstChild), () => view.labels[shown]));
  canvas.before(note);
  canvas.after(compared);
  canvas.style.minHeight = "";
  menu.onchange = () => {
    show(Number(menu.value));
    select(view.names[shown], menu, positionIn(view.labels[shown]));
  };
  onWidthChange(canvas, () => show(shown));
  followSelection((name) => show(view.names?.includes(name) ? selectedRow(view) : shown));
}
