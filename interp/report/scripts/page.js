// Draws each view when it comes near the screen.
const drawers = { figure: drawFigure, map: drawMap, shaded: drawShaded, attention: drawAttention, table: drawTable, diagram: drawDiagram, "neuron-graph": drawNeuronGraph };
const started = new Set();
let queue = Promise.resolve();

// One at a time, with a pause in which the browser can show each and answer the user.
function draw(figure) {
  if (started.has(figure)) return;
  started.add(figure);
  queue = queue.then(async () => {
    await drawers[figure.classList[0]](figure, views[figure.dataset.view]);
    figure.dataset.drawn = "";
    await new Promise((resume) => setTimeout(resume));
  }).catch(reportError);
}

document.documentElement.classList.add("scripted");
const figures = [...document.querySelectorAll("figure[data-view]")];
const panels = [...profiles, ...views].flatMap((source) => source.panels ?? []);
addEventListener("beforeprint", () => figures.forEach(draw));
queue = unpackPatterns().then(() => {
  findSelectable(panels);
  selected = inAddress();
  startInspector(panels);
});
const observer = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
  { rootMargin: "300px" },
);
for (const figure of figures) observer.observe(figure);
matchMedia("(prefers-color-scheme: dark)").onchange = () => plots.forEach((drawn) => Plotly.relayout(drawn, pageTheme()));
// Following a link to a section must not drop the selection.
for (const link of document.querySelectorAll(".findings a")) {
  link.onclick = (event) => {
    if (!selected && hasAddress) return;
    event.preventDefault();
    document.querySelector(link.hash).scrollIntoView();
  };
}
