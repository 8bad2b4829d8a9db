// Files of what the screen shows. A picture is dark on white, under its title, and each file has a name of its own.
const LONGEST_NAME = 70;

// The page's title, the section's and the figure's.
function titlesOf(figure) {
  const parts = [figure.closest("section")?.querySelector(":scope > h2"), figure.querySelector("h3")];
  return [...new Set([document.title, ...parts.filter(Boolean).map((part) => part.textContent)])];
}

function fileName(figure, detail = "") {
  const slug = (text, most) => [...text.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-")].slice(0, most).join("").replace(/^-|-$/g, "");
  const name = (each) => titlesOf(each).map((title) => slug(title, LONGEST_NAME / 2)).join("_");
  const rank = [...document.querySelectorAll("figure")].filter((each) => name(each) === name(figure)).indexOf(figure);
  return [name(figure), rank > 0 && rank + 1, slug(detail, LONGEST_NAME)].filter(Boolean).join("_");
}

function download(name, href) {
  element("a", { download: name, href }).click();
}

const fileOf = (drawn) => `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(drawn))}`;

function underTitle(figure, href) {
  const drawn = new DOMParser().parseFromString(decodeURIComponent(href.slice(href.indexOf(",") + 1)), "image/svg+xml").documentElement;
  const [width, height] = ["width", "height"].map((side) => parseFloat(drawn.getAttribute(side)));
  const titles = titlesOf(figure);
  const own = wrapped(titles.pop(), (width - 8) / 1.3).map((line) => [line, { "font-size": 13, "font-weight": "bold" }]);
  const lines = [...own, ...wrapped(titles.join(": "), width - 8).map((line) => [line, { fill: "#555" }])];
  const top = 16 * lines.length + 10;
  drawn.setAttribute("y", top);
  const whole = picture(width, height + top, shape("rect", { width: "100%", height: "100%", fill: "#fff" }),
    shape("g", { class: "heading" }, ...lines.map(([line, style], place) => shape("text", { x: 4, y: 16 * (place + 1), ...style }, line))), drawn);
  whole.setAttribute("color", "#000");
  return fileOf(whole);
}

async function asPng(href) {
  const image = element("img", { src: href });
  await image.decode();
  const scale = Math.min(3, 8000 / Math.max(image.width, image.height));
  const sheet = element("canvas", { width: scale * image.width, height: scale * image.height });
  const context = sheet.getContext("2d");
  context.fillStyle = "#fff"; // a picture of fractional size leaves its edge uncovered
  context.fillRect(0, 0, sheet.width, sheet.height);
  context.drawImage(image, 0, 0, sheet.width, sheet.height);
  return sheet.toDataURL();
}

// `file()` gives the address of the picture as it is now, as SVG. `detail()` says which of the figure's pictures that is.
function exportButtons(figure, file, detail = () => "") {
  return ["svg", "png"].map((format) => button(format.toUpperCase(), async () => {
    const href = underTitle(figure, await file());
    download(`${fileName(figure, detail())}.${format}`, format === "svg" ? href : await asPng(href));
  }));
}
