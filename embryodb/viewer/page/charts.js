// Variance within and between founder lineages over time, of position and of a gene.
"use strict";

const CHART = { height: 132, top: 42, bottom: 22 };

async function showCharts({ main: { specimen, index }, genes, depth, colouring, atlas, planes }) {
  $("charts").hidden = planes || !specimen.placed;
  if ($("charts").hidden || $("history").hidden) return;
  const name = genes.find((gene) => specimen.geneNames.includes(gene));
  const kinds = colouring === "score" ? ["measured"] : undefined;
  const [position, gene] = await Promise.all([specimen.load("variance"), name && specimen.gene(name, kinds)]);
  const colours = [atlas.palettes.genes[2], atlas.palettes.genes[1]];
  const charts = [[`Variance of nuclear position (${specimen.lengthUnit}²)`, position]];
  if (gene) charts.push([`Variance of ${name} ${gene.state ? "probability" : "score"} among nuclei`, gene.variance]);
  const founders = range(0, specimen.size).filter((cell) => specimen.cells.generation[cell] === depth);
  const few = founders.length <= 4 && founders.map((cell) => specimen.label(cell)).join(", ");
  const keys = ["within", `between the lineages of ${few || counted(founders.length, "founder")}`];
  $("charts").replaceChildren(
    ...charts.map(([title, series]) => chart(specimen, index, title, series[depth], colours, keys)),
  );
}

function chart(specimen, index, title, series, colours, keys) {
  const width = $("charts").clientWidth;
  const { times } = specimen;
  const x = timeScale(specimen, width);
  const high = rangeOf(series)[1] || 1;
  const floor = CHART.height - CHART.bottom;
  const y = (value) => floor - (value / high) * (floor - CHART.top);
  const line = (d, stroke, more) => shape("path", { d, stroke, fill: "none", ...more });
  const text = (words, x, y, anchor, more) => shape("text", { x, y, "text-anchor": anchor, ...more }, words);
  const parts = [text(title, 0, 13, "start", { class: "title" }), text(specimen.timeUnit, 0, floor + 15, "start")];
  for (const value of ticks(0, high, 1.6)) {
    parts.push(
      line(`M${AXIS.left} ${y(value)}H${x(times.at(-1))}`, "#e0e3e8"),
      text(figure(value), AXIS.left - 6, y(value) + 4, "end"),
    );
  }
  for (const time of ticks(times[0], times.at(-1), 4)) parts.push(text(figure(time), x(time), floor + 15, "middle"));
  series.forEach((values, which) => {
    const steps = times.map((time, at) =>
      Number.isNaN(values[at]) ? "" : `${values[at - 1] >= 0 ? "L" : "M"}${x(time)} ${y(values[at])}h0`,
    );
    const left = [1, 64][which];
    parts.push(
      line(`${steps.join("")}M${left} 25h12`, colours[which], {
        "stroke-width": 1.75,
        "stroke-linecap": "round",
        "stroke-linejoin": "round",
      }),
      text(keys[which], left + 17, 29, "start"),
    );
  });
  parts.push(line(`M${x(times[index])} ${CHART.top - 6}V${floor}`, "#1f2530", { "stroke-dasharray": "3 2" }));
  const now = series.map((values) => (values[index] >= 0 ? figure(values[index]) : "unknown"));
  const made = shape(
    "svg",
    { height: CHART.height, role: "img" },
    shape("title", {}, `${title}: ${now[0]} within lineages, ${now[1]} between`),
    ...parts,
  );
  made.onclick = (event) => goTo(nearest(times.map(x), event.clientX - made.getBoundingClientRect().x));
  return made;
}
