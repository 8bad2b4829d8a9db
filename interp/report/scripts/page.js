// Draws each view when it comes near the screen.
const drawers = { figure: drawFigure, map: drawMap, shaded: drawShaded, attention: drawAttention, table: drawTable, diagram: drawDiagram, "neuron-graph": drawNeuronGraph };
const drawings = new Map();
let queue = Promise.resolve();

function drawNow(figure) {
  async function work() {
    await drawers[figure.classList[0]](figure, views[figure.dataset.view]);
    figure.dataset.drawn = "";
  }
  if (!drawings.has(figure)) drawings.set(figure, work().catch(reportError));
  return drawings.get(figure);
}

// One at a time, with a pause in which the browser can show each and answer the user.
function draw(figure) {
  observer.unobserve(figure);
  queue = queue.then(() => drawNow(figure)).then(() => new Promise((resume) => requestAnimationFrame(() => setTimeout(resume))));
}

document.documentElement.classList.add("scripted");
const figures = [...document.querySelectorAll("figure[data-view]")];
const panels = [...profiles, ...views].flatMap((source) => source.panels ?? []);
findSelectable(panels);
selected = inAddress();
startInspector(panels);
const observer = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
  { rootMargin: "300px" },
);
for (const figure of figures) observer.observe(figure);
matchMedia("(prefers-color-scheme: dark)").onchange = themePlots;
// Following a link to a section must not drop the selection.
for (const link of document.querySelectorAll(".findings a")) {
  link.onclick = (event) => {
    if (!selected && hasAddress) return;
    event.preventDefault();
    document.querySelector(link.hash).scrollIntoView();
  };
}
