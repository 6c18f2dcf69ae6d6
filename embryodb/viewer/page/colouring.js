// The ways to colour cells. Each gives a legend and, for each side, `paint(cell, row)`: red, green, blue and
// opacity, from 0 to 1. Cells that are beside the point are drawn as glass, so that the rest show through.
"use strict";

const GLASS = 0.5;
const UNKNOWN = 255; // in place of a percentage
const MOST_GENES = 3;
const SIGNIFICANT = 0.05; // the q below which a difference is solid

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
  level: { name: "Gene level", offered: anyGene("levels"), genes: true, make: byLevel },
  annotation: { name: "Annotation", offered: ({ keys }) => keys.length, make: byAnnotation },
  difference: {
    name: "Difference from controls",
    offered: ({ sides }) => sides.some((side) => side.specimen.differences.length),
    make: byDifference,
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
  chooseGenes(moment);
  moment.glass = moment.surface === "solid" ? 1 : GLASS;
  moment.missing = rgba(moment.atlas.palettes.missing, moment.glass);
  const { paints, ...legend } = await COLOURINGS[moment.colouring].make(moment);
  moment.legend = legend;
  moment.sides.forEach((side, at) => (side.paint = paints[at]));
}

/** `slots` has the gene of each colour, or "", and `genes` the same without gaps. */
function chooseGenes(moment) {
  const kind = { score: "measured", level: "levels" }[moment.colouring];
  const names = moment.sides.flatMap(({ specimen }) => (kind ? specimen.genes[kind] : specimen.geneNames));
  moment.geneNames = [...new Set(names)];
  const spelt = (gene) =>
    names.find((name) => name === gene) ?? names.find((name) => name.toLowerCase() === gene.toLowerCase()) ?? "";
  const asked = view.settings.getAll("gene").slice(0, MOST_GENES);
  const lacking = asked.filter((gene) => gene && !spelt(gene));
  if (lacking.length)
    tell(`${moment.main.specimen.name} has no ${kind === "levels" ? "levels of" : "gene"} ${lacking.join(", ")}.`);
  const slots = asked.length ? asked.map(spelt) : moment.geneNames.slice(0, 1);
  moment.slots = slots.map((gene, at) => (slots.indexOf(gene) === at ? gene : ""));
  moment.genes = moment.slots.filter(Boolean);
  if (!moment.genes.length && COLOURINGS[moment.colouring].genes) moment.colouring = "founder";
}

/** "A, B", or "A and 4 more". */
const inBrief = (names) => (names.length > 2 ? `${names[0]} and ${figure(names.length - 1)} more` : names.join(", "));

function byFounder(moment) {
  const { categories, neutral } = moment.atlas.palettes;
  const [colours, grey] = [categories.map((hex) => rgba(hex)), rgba(neutral)];
  if (moment.clones.length && !moment.group) return byClone(moment, colours, grey);
  const sources = moment.sides.map((side) => founderSource(side, moment));
  const inSource = (at, cell) => (sources[at] === moment.sides[at].specimen ? cell : moment.sides[at].common(cell));
  const paints = sources.map(
    (source, at) => (cell) => colours[source.founders[moment.depth][inSource(at, cell)]] ?? grey,
  );
  if (sources.every((source) => !source.cells.generation.some(Boolean))) {
    return { title: "No divisions are known", note: "Colours only tell cells apart", entries: [], paints };
  }
  const names = colours.map(() => new Set()); // of the founders that have cells in the picture
  sources.forEach((source, at) => {
    const { parent, generation } = source.cells;
    for (const own of moment.sides[at].frame.cell) {
      let cell = inSource(at, own);
      while (generation[cell] > moment.depth) cell = parent[cell];
      names[source.founders[moment.depth][cell]]?.add(source.label(cell));
    }
  });
  const entries = names.map((all, index) => [colours[index], inBrief([...all])]);
  const borrowed = moment.sides.some((side, at) => sources[at] !== side.specimen);
  const notes = [
    names.some((all) => all.size > 1) && "Colours repeat",
    entries.some(([, label]) => label.includes("?")) && "A name with ? comes from a match",
  ];
  entries.push([grey, borrowed ? "unmatched or other" : "other"]);
  return { title: "Founder lineage", note: notes.filter(Boolean).join(". "), entries, paints };
}

/** Each chosen clone has a colour of its own. Where one lies within another, the inner one shows. */
function byClone(moment, colours, grey) {
  const { clones, main } = moment;
  const inner = clones.toSorted((a, b) => b - a);
  const colourOf = (top) => colours[clones.indexOf(top) % colours.length] ?? grey;
  const above = (side, cell, top) => side === main && cell < top;
  const paints = moment.sides.map((side) => (cell) => {
    const lines = inner.filter((top) => inLineOf(top, side, cell, moment));
    return colourOf(lines.find((top) => !above(side, cell, top)) ?? lines.at(-1));
  });
  return { title: "Lineage of", entries: clones.map((top) => [colourOf(top), main.specimen.label(top)]), paints };
}

/** `reader(side)` gives that side's `(cell, row) => place among the names`. */
function byCategory(moment, title, names, reader, rest) {
  const { categories } = moment.atlas.palettes;
  const colours = categories.map((hex) => rgba(hex));
  const readers = moment.sides.map(reader);
  const shown = new Set(
    moment.sides.flatMap(({ frame }, at) =>
      Array.from(frame.cell, (cell, place) => readers[at](cell, frame.row[place])),
    ),
  );
  const named = colours.map((_, at) => names.filter((_, place) => place % colours.length === at && shown.has(place)));
  return {
    title,
    note: named.some((all) => all.length > 1) && "Colours repeat",
    entries: [...named.map((all, at) => [colours[at], inBrief(all)]), [moment.missing, rest]],
    paints: readers.map((read) => (cell, row) => colours[read(cell, row) % colours.length] ?? moment.missing),
  };
}

function byAnnotation(moment) {
  const places = new Map(moment.groups.map((value, at) => [value, at]));
  const reader =
    ({ annotation }) =>
    (cell) =>
      places.get(annotation?.values[annotation.value[cell]]);
  return byCategory(moment, `Commonest ${moment.key} of the descendants`, moment.groups, reader, "not known");
}

/** The scale is that of the whole movie, less its brightest few nuclei. */
async function byLevel(moment) {
  const [gene] = moment.genes;
  const files = await Promise.all(moment.sides.map(({ specimen }) => specimen.gene(gene, ["levels"])));
  const tops = files.filter(Boolean).map((file) => (file.top ??= quantile(file.level, 0.995)));
  const reader = (_, at) => (cell, row) => files[at]?.level[row];
  return byAmount(moment, `${gene}: level above the background`, [0, Math.max(...tops, 0) || 1], reader);
}

function quantile(values, share) {
  const known = values.filter(Number.isFinite).sort();
  return known[Math.floor(share * (known.length - 1))] ?? 0;
}

async function byDifference(moment) {
  moment.tests = [...new Set(moment.sides.flatMap(({ specimen }) => specimen.differences))];
  moment.test = view.choice("test", moment.tests);
  const files = await Promise.all(moment.sides.map(({ specimen }) => specimen.listed("differences", moment.test)));
  const most = Math.max(...rangeOf(files.map((file) => file?.effect)).map(Math.abs));
  const title = `${moment.test} (${files.find(Boolean).unit})`;
  const reader = (_, at) => (cell) => files[at]?.effect[cell];
  const legend = byAmount(moment, title, [-most, most], reader, moment.atlas.palettes.effects);
  const paints = legend.paints.map((paint, at) => (cell) => {
    const tint = paint(cell);
    return tint === moment.missing || files[at].q[cell] < SIGNIFICANT ? tint : tint.with(3, moment.glass);
  });
  return { ...legend, paints, note: moment.glass < 1 && `Solid where q < ${SIGNIFICANT}` };
}

/** `reader(side)` gives that side's `(cell, row) => number`. */
function byAmount(moment, title, [low, high], reader, palette = moment.atlas.palettes.amounts) {
  const stops = palette.map((hex) => rgba(hex));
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
  const { genes, slots, glass, missing, sides, atlas } = moment;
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
  const on = (bits) => genes.filter((_, bit) => bits & (1 << bit));
  const slotBits = (bits) => on(bits).reduce((sum, gene) => sum + (1 << slots.indexOf(gene)), 0);
  const colours = range(0, 2 ** genes.length).map((bits) =>
    rgba(atlas.palettes.genes[slotBits(bits)], bits ? 1 : glass),
  );
  const blend = (own, row) => {
    const levels = own.map((file) => level(file, row));
    if (levels.some(Number.isNaN)) return missing;
    if (measure === "state") return colours[levels.reduce((bits, state, bit) => bits + (state << bit), 0)];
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
  const entries = [...colours.map((colour, bits) => [colour, on(bits).join(" + ") || "off"]), unknown];
  if (measure === "state") return { title, note, entries, paints };
  return { title: `${title}, as a blend`, note, entries, paints, blended: colours };
}

async function byAnswer(moment) {
  const answer = (moment.answer = await ask(moment, view.text("sql")));
  const [title, found] = [answer.title ?? "SQL result", moment.sides.map((side) => answerIn(answer, side))];
  const reader = (_, at) => (cell, row) => found[at]?.values[row];
  const legend =
    found.some(Boolean) && !answer.categories
      ? byAmount(moment, title, rangeOf(found.map((one) => one?.values)), reader)
      : byCategory(moment, title, answer.categories ?? [], reader, "other");
  return { ...legend, note: whereRowsAre(answer, moment.sides) || legend.note };
}

/** Why nothing is coloured, if so. */
function whereRowsAre(answer, sides) {
  if (answer.error || sides.some((side) => answerIn(answer, side)?.frames.includes(side.index))) return "";
  const side = sides.find((one) => answerIn(answer, one));
  if (side) {
    const [{ frames }, { specimen }] = [answerIn(answer, side), side];
    const times = new Set([frames[0], frames.at(-1)].map((index) => specimen.time(index)));
    return `No row is about this frame: they are at ${[...times].join(" to ")}`;
  }
  if (answer.ambiguous) return "Each specimen numbers its own cells: add the column specimen";
  const others = answer.about.filter((name) => sides.every(({ specimen }) => specimen.name !== name));
  return others.length
    ? `The rows are about ${inBrief(others)}: click one to go there`
    : "No row names a cell or nucleus here";
}
