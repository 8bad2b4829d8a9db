// Attention patterns: one head as a heat map or as shaded tokens, or a group of heads side by side.
const BLUES = [[0, [247, 251, 255]], [0.5, [107, 174, 214]], [1, [8, 48, 107]]];
const [AS_MAP, AS_TEXT, SIDE_BY_SIDE, IN_CIRCUITSVIS] = ["heat map", "shaded tokens", "side by side", "circuitsvis"];
const LONG_TEXT = 96, SMALL_MAP = 270;
let weights;

const unpacked = (async () => {
  const stream = new Blob([bytesOf(patterns.weights)]).stream().pipeThrough(new DecompressionStream("deflate"));
  weights = new Uint16Array(await new Response(stream).arrayBuffer());
})();

// Some rows of a head's pattern: by default, all.
function patternOf(panel, head, from = 0, to = panel.queries.length) {
  const start = panel.starts[panel.heads.indexOf(head)], width = panel.keys.length;
  return Float32Array.from(weights.subarray(start + from * width, start + to * width), (weight) => weight / patterns.unit);
}

const exampleNote = (panel) => /^\d+:/.test(panel.example) ? `Example ${panel.example}` : panel.example;
const patternDetail = (panel, ...parts) => [...parts, exampleNote(panel).split(":")[0]].join(" ");

// Given `room` that its tokens do not fit, it has positions for labels, so that the whole of it is in sight.
function attentionMap(panel, head, room = Infinity) {
  const fits = 24 + axisOf(panel.queries).size + LINE * panel.keys.length + 8 <= room;
  const labels = (tokens) => fits ? tokens : tokens.map((_, place) => String(place));
  return {
    z: patternOf(panel, head), x: labels(panel.keys), y: labels(panel.queries),
    xTitle: fits ? "key (attended to)" : "position of the key (attended to)", yTitle: fits ? "query" : "position of the query",
    title: `attention of ${head}`, low: 0, high: 1, scale: BLUES, square: true, fits, key: [exampleNote(panel)],
    describe: (query, key) => `${panel.queries[query]} (${query}) \u2192 ${panel.keys[key]} (${key})`,
  };
}

// Where one query looks. Attention rests on a first token, which would leave all others pale, so it may be off the scale.
function attentionText(panel, head, query, room, choose) {
  const cells = patternOf(panel, head, query, query + 1);
  if (panel.causal) cells.fill(NaN, query + 1);
  const limit = Math.max(0.05, ...cells.subarray(panel.causal ? 1 : 0).filter((weight) => weight >= 0));
  const drawn = shadedPicture({
    tokens: panel.keys.map((token) => token.replaceAll("\u2423", " ")), cells, limits: [limit], signed: false, scale: BLUES,
    title: `attention of ${head} from ${panel.queries[query]} (${query})`, marks: [panel.cross ? -1 : query],
  }, 0, room);
  addNotes(drawn, [cells[0] > limit && `The first token has ${brief(cells[0], 2)}, which is off the scale.`, exampleNote(panel)].filter(Boolean));
  if (!panel.cross) {
    drawn.style.cursor = "pointer";
    drawn.onclick = ({ target }) => {
      const place = target.closest("[data-place]")?.dataset.place;
      if (place !== undefined) choose(Number(place));
    };
  }
  return drawn;
}

function sideBySide(panel, room, source) {
  const columns = Math.min(panel.heads.length, Math.max(1, Math.floor(room / (SMALL_MAP + 12)))), width = Math.floor(Math.min(420, room / columns));
  const parts = panel.heads.map((head) => heatmapPicture({ ...attentionMap(panel, head, width - 12), key: [], small: true }, width - 12));
  const height = Number(parts[0].getAttribute("height")) + 12;
  const placed = parts.map((part, place) => {
    const head = panel.heads[place];
    const frame = shape("rect", { x: -4, y: -4, width: width - 4, height: height - 4, rx: 4, fill: "transparent", stroke: head === selected ? MARK : "none", "stroke-width": 3 });
    const group = shape("g", { transform: `translate(${6 + width * (place % columns)},${6 + height * Math.floor(place / columns)})`, "data-head": head, cursor: "pointer" }, part, frame);
    group.onclick = () => select(head, source);
    return group;
  });
  return addNotes(picture(width * columns, height * Math.ceil(parts.length / columns), ...placed), [exampleNote(panel)]);
}

const startCircuitsVis = () => runLibrary("circuitsvis");

// It opens on the first head that it is given.
function drawInCircuitsVis(canvas, panel, first, id) {
  startCircuitsVis();
  canvas.replaceChildren(element("div", { id, className: "overview" }));
  const heads = [first, ...panel.heads.filter((head) => head !== first)];
  CircuitsVis.render(id, CircuitsVis.AttentionHeads, {
    attention: heads.map((head) => panel.queries.map((_, query) => Array.from(patternOf(panel, head, query, query + 1)))),
    attentionHeadNames: heads,
    tokens: panel.keys,
    maskUpperTri: panel.causal,
  });
}

function offer(menu, names, wanted = menu.value) {
  const distinct = [...new Set(names)];
  menu.replaceChildren(...distinct.map((name) => new Option(name, name)));
  if (distinct.includes(wanted)) menu.value = wanted;
}

// The query stays where it was while the example does. On another, it is the last.
function offerQueries(menu, panel) {
  const tokens = panel.queries.map((token, place) => `from ${token} (${place})`);
  offer(menu, tokens, menu.dataset.example === panel.example && tokens.includes(menu.value) ? menu.value : tokens.at(-1));
  menu.dataset.example = panel.example;
}

async function drawAttention(figure, view) {
  await unpacked;
  const canvas = figure.querySelector(".canvas"), show = heatmapIn(canvas);
  const [example, head, form, query] = ["Example", "Head", "Shown as", "Query"].map((name) => element("select", { ariaLabel: name }));
  const panel = () => view.panels.find((each) => each.example === example.value && each.heads.includes(head.value));
  const detail = () => patternDetail(panel(), head.value, { [AS_TEXT]: `from ${query.selectedIndex}`, [SIDE_BY_SIDE]: SIDE_BY_SIDE }[form.value] ?? "");
  const exports = exportButtons(figure, () => fileOf(canvas.firstChild), detail);
  figure.querySelector(".tools").append(example, head, form, query, ...exports);
  offer(head, view.panels.flatMap((each) => each.heads).sort(byName), view.first);

  function update() {
    offer(example, view.panels.filter((each) => each.heads.includes(head.value)).map((each) => each.example));
    const own = panel(), room = canvas.clientWidth, isLong = own.keys.length > LONG_TEXT;
    const forms = [AS_MAP, AS_TEXT, own.heads.length > 1 && SIDE_BY_SIDE, own.overview && IN_CIRCUITSVIS].filter(Boolean);
    offer(form, forms, form.value || (isLong ? AS_TEXT : AS_MAP));
    offerQueries(query, own);
    document.getElementById("tip").hidden = true;
    example.hidden = example.length < 2;
    query.hidden = form.value !== AS_TEXT;
    for (const each of exports) each.hidden = form.value === IN_CIRCUITSVIS; // it has no picture to give
    if (form.value === AS_MAP) return show(attentionMap(own, head.value, isLong ? room : Infinity));
    show(null);
    if (form.value === IN_CIRCUITSVIS) return drawInCircuitsVis(canvas, own, head.value, `overview-${figure.dataset.view}`);
    if (form.value === SIDE_BY_SIDE) return canvas.replaceChildren(sideBySide(own, room, canvas));
    canvas.replaceChildren(attentionText(own, head.value, query.selectedIndex, room, (place) => {
      query.selectedIndex = place;
      update();
    }));
  }

  example.onchange = form.onchange = query.onchange = update;
  head.onchange = () => head.value === selected ? update() : select(head.value, head);
  onWidthChange(canvas, () => form.value === IN_CIRCUITSVIS || update());
  followSelection((name) => {
    const held = view.panels.some((each) => each.heads.includes(name));
    if (held) head.value = name;
    if (held || !canvas.hasChildNodes() || form.value === SIDE_BY_SIDE) update();
  });
  canvas.style.minHeight = "";
}

// For the side panel. Gives the figure, and `show(panels, head)`. Tokens that the map has no room for follow it as text.
function selectedAttention() {
  const [canvas, text] = ["canvas", "text"].map((className) => element("div", { className }));
  const example = element("select", { ariaLabel: "Example" }), query = element("select", { ariaLabel: "Query" });
  const figure = element("figure", {}, element("h3", {}, "Attention")), showMap = heatmapIn(canvas);
  let panels = [], head;
  const panel = () => panels.findLast((each) => each.example === example.value);
  const exports = exportButtons(figure, () => fileOf(canvas.firstChild), () => patternDetail(panel(), head));
  figure.append(element("div", { className: "tools" }, example, ...exports), canvas, element("div", { className: "tools" }, query), text);

  function update() {
    const map = attentionMap(panel(), head, canvas.clientWidth);
    showMap({ ...map, key: map.fits ? map.key : [] });
    offerQueries(query, panel());
    text.hidden = query.hidden = map.fits;
    if (map.fits) return text.replaceChildren();
    text.replaceChildren(attentionText(panel(), head, query.selectedIndex, canvas.clientWidth - 16, (place) => {
      query.selectedIndex = place;
      update();
    }));
  }

  example.onchange = query.onchange = update;
  onWidthChange(canvas, () => panels.length && update());
  return [figure, async (...chosen) => {
    await unpacked;
    [panels, head] = chosen;
    offer(example, panels.map((each) => each.example));
    update();
  }];
}
