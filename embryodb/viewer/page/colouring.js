// The ways to colour cells. Each gives a legend and, for each side, `paint(cell, row)`: red, green, blue and
// opacity, from 0 to 1. Cells that are beside the point are drawn as glass, so that the rest show through.
"use strict";

const GLASS = 0.5;
const UNKNOWN = 255; // in place of a percentage
const MOST_GENES = 3;

const rgba = (hex, opacity = 1) => [...[1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16) / 255), opacity];
const css = ([red, green, blue]) =>
  `rgb(${Math.round(red * 255)} ${Math.round(green * 255)} ${Math.round(blue * 255)})`;
const mix = (a, b, share) => a.map((value, at) => value + (b[at] - value) * share);

const anyCanonical = ({ sides }) => sides.some((side) => side.specimen.canonical);
const anyGene =
  (...kinds) =>
  ({ sides }) =>
    sides.some((side) => kinds.some((kind) => side.specimen.genes[kind].length));

const COLOURINGS = {
  founder: { name: "Founder lineage", offered: () => true, make: byFounder },
  generation: {
    name: "Generation",
    offered: () => true,
    make: (moment) => byColumn(moment, "generation", "Generation"),
  },
  state: {
    name: "Gene state",
    offered: anyGene("inferred", "measured"),
    genes: true,
    make: (moment) => byGenes(moment, "state"),
  },
  probability: {
    name: "Gene probability",
    offered: anyGene("inferred"),
    genes: true,
    make: (moment) => byGenes(moment, "probability"),
  },
  score: {
    name: "Measured gene score",
    offered: anyGene("measured"),
    genes: true,
    make: (moment) => byGenes(moment, "score"),
  },
  spread: {
    name: "Stereotypy of position",
    offered: anyCanonical,
    make: (moment) => byColumn(moment, "spread", "SD of position between embryos", "lengthUnit"),
  },
  timing: {
    name: "Stereotypy of division",
    offered: anyCanonical,
    make: (moment) => byColumn(moment, "timing", "SD of division time between embryos", "timeUnit"),
  },
  presence: {
    name: "Presence",
    offered: anyCanonical,
    make: (moment) =>
      byAmount(
        moment,
        "Share of embryos that have the cell",
        [0, 1],
        ({ specimen }) =>
          (cell) =>
            specimen.cells.presence?.[cell],
      ),
  },
  confidence: {
    name: "Match confidence",
    offered: ({ reference }) => reference,
    make: (moment) =>
      byAmount(
        moment,
        `Probability of the match in ${moment.reference.name}`,
        [0, 1],
        ({ matches }) =>
          (cell) =>
            matches?.probability[cell],
      ),
  },
  sql: { name: "SQL result", offered: ({ atlas }) => atlas.answers && view.text("sql"), make: byAnswer },
};

/** Adds `colouring`, `genes` and `legend` to a moment, and `paint` to its sides. */
async function colour(moment) {
  moment.colourings = Object.keys(COLOURINGS).filter((key) => COLOURINGS[key].offered(moment));
  moment.colouring = view.choice("colour", moment.colourings);
  const names = moment.sides.flatMap(({ specimen }) =>
    moment.colouring === "score" ? specimen.genes.measured : specimen.geneNames,
  );
  moment.geneNames = [...new Set(names)];
  const asked = view.settings
    .getAll("gene")
    .map((gene) => moment.geneNames.find((name) => name.toLowerCase() === gene.toLowerCase()));
  moment.genes = asked.some(Boolean)
    ? [...new Set(asked.filter(Boolean))].slice(0, MOST_GENES)
    : moment.geneNames.slice(0, 1);
  moment.glass = moment.surface === "solid" ? 1 : GLASS;
  moment.missing = rgba(moment.atlas.palettes.missing, moment.glass);
  const { paints, ...legend } = await COLOURINGS[moment.colouring].make(moment);
  moment.legend = legend;
  moment.sides.forEach((side, at) => (side.paint = paints[at]));
}

function byFounder(moment) {
  const { categories, neutral } = moment.atlas.palettes;
  const colours = categories.map((hex) => rgba(hex));
  const grey = rgba(neutral);
  const sources = moment.sides.map((side) => founderSource(side, moment));
  const paints = moment.sides.map((side, at) => {
    const founders = sources[at].founders[moment.depth];
    return (cell) => colours[founders[sources[at] === side.specimen ? cell : side.common(cell)]] ?? grey;
  });
  if (sources.every((source) => !source.cells.generation.some(Boolean))) {
    return { title: "No divisions are known", note: "Colours only tell cells apart", entries: [], paints };
  }
  const names = colours.map(() => []);
  for (const source of new Set(sources)) {
    source.founders[moment.depth].forEach((index, cell) => {
      if (source.cells.generation[cell] === moment.depth)
        names[index]?.push(names[index].length < 2 && source.label(cell));
    });
  }
  const text = (all) => (all.length > 2 ? `${all[0]} +${figure(all.length - 1)}` : all.join(", "));
  const entries = names.map((all, index) => [colours[index], text(all)]).filter(([, label]) => label);
  const borrowed = moment.sides.some((side, at) => sources[at] !== side.specimen);
  const stray = sources.some((source) => source.founders[moment.depth].includes(-1));
  if (borrowed || stray) entries.push([grey, borrowed ? "unmatched or other" : "other"]);
  const count = names.flat().length;
  const note = count > colours.length && `Colours repeat among ${counted(count, "founder")}`;
  return { title: "Founder lineage", note, entries, paints };
}

/** `reader(side)` gives that side's `(cell, row) => number`. */
function byAmount(moment, title, [low, high], reader) {
  const stops = moment.atlas.palettes.amounts.map((hex) => rgba(hex));
  const ramp = Array.from({ length: 64 }, (_, step) => {
    const place = (step / 64) * (stops.length - 1);
    return mix(stops[Math.floor(place)], stops[Math.floor(place) + 1], place % 1);
  });
  const shade = (value) => ramp[Math.round(clamp((value - low) / (high - low || 1), 0, 1) * 63)] ?? moment.missing;
  const paints = moment.sides.map(reader).map((read) => (cell, row) => shade(read(cell, row)));
  return { title, ramp, low, high, entries: [[moment.missing, "no value"]], paints };
}

function rangeOf(arrays) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of arrays) {
    for (const value of values ?? [])
      if (!Number.isNaN(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return low > high ? [0, 1] : [low, high];
}

function byColumn(moment, column, title, unit) {
  const having = moment.sides.map((side) => side.specimen).filter((specimen) => specimen.cells[column]);
  const range = rangeOf(having.map((specimen) => specimen.cells[column]));
  return byAmount(
    moment,
    unit ? `${title} (${having[0][unit]})` : title,
    range,
    ({ specimen }) =>
      (cell) =>
        specimen.cells[column]?.[cell],
  );
}

/** Each combination of genes has a colour. Probabilities and scores blend those, as if genes were independent. */
async function byGenes(moment, measure) {
  const { genes, glass, missing, sides, atlas } = moment;
  const kinds = measure === "score" ? ["measured"] : undefined;
  const files = await Promise.all(
    sides.map(({ specimen }) => Promise.all(genes.map((gene) => specimen.gene(gene, kinds)))),
  );
  const level = (file, row) => {
    if (!file || file.percent[row] === UNKNOWN) return NaN;
    if (measure !== "state") return file.percent[row] / 100;
    if (!file.state) return Number(file.percent[row] > 50);
    return atlas.evidence[file.evidence[row]] === "prior" ? NaN : file.state[row];
  };
  const measured = sides.filter((_, at) => !kinds && files[at].some((file) => file && !file.state));
  const note = measured.length
    ? `From measured scores in ${measured.map((side) => side.specimen.name).join(" and ")}`
    : "";
  const title = { state: "Genes that are on", probability: "Probability of being on", score: "Measured score" }[
    measure
  ];
  const colours = atlas.palettes.genes.slice(0, 2 ** genes.length).map((hex, bits) => rgba(hex, bits ? 1 : glass));
  const blend = (own, row) => {
    const levels = own.map((file) => level(file, row));
    if (levels.some(Number.isNaN)) return missing;
    const halve = (all, share) => all.slice(all.length / 2).map((_, at) => mix(all[2 * at], all[2 * at + 1], share));
    const [blended] = levels.reduce(halve, colours);
    return blended.with(3, Math.max(...levels) < 0.2 ? glass : 1);
  };
  const paints = files.map((own) => (cell, row) => blend(own, row));
  const unknown = [missing, "no evidence"];
  if (measure !== "state" && genes.length === 1) {
    const ramp = Array.from({ length: 64 }, (_, step) => mix(colours[0], colours[1], step / 63));
    return { title: `${genes[0]}: ${title.toLowerCase()}`, note, ramp, low: 0, high: 1, entries: [unknown], paints };
  }
  const entries = colours.map((colour, bits) => [
    colour,
    genes.filter((_, bit) => bits & (1 << bit)).join(" + ") || "off",
  ]);
  return { title: measure === "state" ? title : `${title}, as a blend`, note, entries: [...entries, unknown], paints };
}

async function byAnswer(moment) {
  const {
    values = [],
    categories,
    title,
    error,
  } = (moment.answer = await ask(moment.main.specimen.name, view.text("sql")));
  const reader = (side) => (cell, row) => (side === moment.main ? values[row] : NaN);
  if (values.length && !categories) return byAmount(moment, title, rangeOf([values]), reader);
  const palette = moment.atlas.palettes.categories.map((hex) => rgba(hex));
  const entries = (categories ?? []).slice(0, palette.length).map((name, at) => [palette[at], name]);
  const paints = moment.sides
    .map(reader)
    .map((read) => (cell, row) => palette[read(cell, row) % palette.length] ?? moment.missing);
  const repeats = categories?.length > palette.length ? `Colours repeat among ${figure(categories.length)} values` : "";
  const note = values.length || error ? repeats : "No row names a nucleus, cell or name of this specimen";
  return { title: title ?? "SQL result", note, entries: [...entries, [moment.missing, "other"]], paints };
}
