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
    make: (display) => byColumn(display, "generation", "Generation"),
  },
  state: {
    name: "Gene state",
    offered: anyGene("inferred", "measured"),
    genes: true,
    make: (display) => byGenes(display, "state"),
  },
  probability: {
    name: "Gene probability",
    offered: anyGene("inferred"),
    genes: true,
    make: (display) => byGenes(display, "probability"),
  },
  score: {
    name: "Measured gene score",
    offered: anyGene("measured"),
    genes: true,
    make: (display) => byGenes(display, "score"),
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
    make: (display) => byColumn(display, "spread", "SD of position between embryos", "lengthUnit"),
  },
  timing: {
    name: "Stereotypy of division",
    offered: anyCanonical,
    make: (display) => byColumn(display, "timing", "SD of division time between embryos", "timeUnit"),
  },
  presence: {
    name: "Presence",
    offered: anyCanonical,
    make: (display) =>
      byAmount(
        display,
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
    make: (display) =>
      byAmount(
        display,
        `Probability of the match in ${display.reference.name}`,
        [0, 1],
        ({ matches }) =>
          (cell) =>
            matches?.probability[cell],
      ),
  },
  sql: { name: "SQL result", offered: ({ atlas }) => atlas.answers && view.text("sql"), make: byAnswer },
};

/** Adds `colouring`, `genes` and `legend` to a display, and `paint` to its sides. */
async function colour(display) {
  display.colourings = Object.keys(COLOURINGS).filter((key) => COLOURINGS[key].offered(display));
  display.colouring = view.choice("colour", display.colourings);
  chooseGenes(display);
  display.glass = display.surface === "solid" ? 1 : GLASS;
  display.missing = rgba(display.atlas.palettes.missing, display.glass);
  const { paints, ...legend } = await COLOURINGS[display.colouring].make(display);
  display.legend = legend;
  display.sides.forEach((side, at) => (side.paint = paints[at]));
}

/** `slots` has the gene of each colour, or "", and `genes` the same without gaps. */
function chooseGenes(display) {
  const kind = { score: "measured", level: "levels" }[display.colouring];
  const names = display.sides.flatMap(({ specimen }) => (kind ? specimen.genes[kind] : specimen.geneNames));
  display.geneNames = [...new Set(names)];
  const spelt = (gene) =>
    names.find((name) => name === gene) ?? names.find((name) => name.toLowerCase() === gene.toLowerCase()) ?? "";
  const asked = view.settings.getAll("gene").slice(0, MOST_GENES);
  const lacking = asked.filter((gene) => gene && !spelt(gene));
  if (lacking.length)
    tell(`${display.main.specimen.name} has no ${kind === "levels" ? "levels of" : "gene"} ${lacking.join(", ")}.`);
  const slots = asked.length ? asked.map(spelt) : display.geneNames.slice(0, 1);
  display.slots = slots.map((gene, at) => (slots.indexOf(gene) === at ? gene : ""));
  display.genes = display.slots.filter(Boolean);
  if (!display.genes.length && COLOURINGS[display.colouring].genes) display.colouring = "founder";
}

/** "A, B", or "A and 4 more". */
const inBrief = (names) => (names.length > 2 ? `${names[0]} and ${figure(names.length - 1)} more` : names.join(", "));

function byFounder(display) {
  const { categories, neutral } = display.atlas.palettes;
  const [colours, grey] = [categories.map((hex) => rgba(hex)), rgba(neutral)];
  if (display.clones.length && !display.group) return byClone(display, colours, grey);
  const sources = display.sides.map((side) => founderSource(side, display));
  const inSource = (at, cell) => (sources[at] === display.sides[at].specimen ? cell : display.sides[at].common(cell));
  const paints = sources.map(
    (source, at) => (cell) => colours[source.founders[display.depth][inSource(at, cell)]] ?? grey,
  );
  if (sources.every((source) => !source.cells.generation.some(Boolean))) {
    return { title: "No divisions are known", note: "Colours only tell cells apart", entries: [], paints };
  }
  const names = colours.map(() => new Set()); // of the founders that have cells in the picture
  sources.forEach((source, at) => {
    const { parent, generation } = source.cells;
    for (const own of display.sides[at].frame.cell) {
      let cell = inSource(at, own);
      while (generation[cell] > display.depth) cell = parent[cell];
      names[source.founders[display.depth][cell]]?.add(source.label(cell));
    }
  });
  const entries = names.map((all, index) => [colours[index], inBrief([...all])]);
  const borrowed = display.sides.some((side, at) => sources[at] !== side.specimen);
  const notes = [
    names.some((all) => all.size > 1) && "Colours repeat",
    entries.some(([, label]) => label.includes("?")) && "A name with ? comes from a match",
  ];
  entries.push([grey, borrowed ? "unmatched or other" : "other"]);
  return { title: "Founder lineage", note: notes.filter(Boolean).join(". "), entries, paints };
}

/** Each chosen clone has a colour of its own. Where one lies within another, the inner one shows. */
function byClone(display, colours, grey) {
  const { clones, main } = display;
  const inner = clones.toSorted((a, b) => b - a);
  const colourOf = (top) => colours[clones.indexOf(top) % colours.length] ?? grey;
  const above = (side, cell, top) => side === main && cell < top;
  const paints = display.sides.map((side) => (cell) => {
    const lines = inner.filter((top) => inLineOf(top, side, cell, display));
    return colourOf(lines.find((top) => !above(side, cell, top)) ?? lines.at(-1));
  });
  return { title: "Lineage of", entries: clones.map((top) => [colourOf(top), main.specimen.label(top)]), paints };
}

/** `reader(side)` gives that side's `(cell, row) => place among the names`. */
function byCategory(display, title, names, reader, rest) {
  const { categories } = display.atlas.palettes;
  const colours = categories.map((hex) => rgba(hex));
  const readers = display.sides.map(reader);
  const shown = new Set(
    display.sides.flatMap(({ frame }, at) =>
      Array.from(frame.cell, (cell, place) => readers[at](cell, frame.row[place])),
    ),
  );
  const named = colours.map((_, at) => names.filter((_, place) => place % colours.length === at && shown.has(place)));
  return {
    title,
    note: named.some((all) => all.length > 1) && "Colours repeat",
    entries: [...named.map((all, at) => [colours[at], inBrief(all)]), [display.missing, rest]],
    paints: readers.map((read) => (cell, row) => colours[read(cell, row) % colours.length] ?? display.missing),
  };
}

function byAnnotation(display) {
  const places = new Map(display.groups.map((value, at) => [value, at]));
  const reader =
    ({ annotation }) =>
    (cell) =>
      places.get(annotation?.values[annotation.value[cell]]);
  return byCategory(display, `Commonest ${display.key} of the descendants`, display.groups, reader, "not known");
}

/** The scale is that of the whole movie, less its brightest few nuclei. */
async function byLevel(display) {
  const [gene] = display.genes;
  const files = await Promise.all(display.sides.map(({ specimen }) => specimen.gene(gene, ["levels"])));
  const tops = files.filter(Boolean).map((file) => (file.top ??= quantile(file.level, 0.995)));
  const reader = (_, at) => (cell, row) => files[at]?.level[row];
  return byAmount(display, `${gene}: level above the background`, [0, Math.max(...tops, 0) || 1], reader);
}

function quantile(values, share) {
  const known = values.filter(Number.isFinite).sort();
  return known[Math.floor(share * (known.length - 1))] ?? 0;
}

async function byDifference(display) {
  display.tests = [...new Set(display.sides.flatMap(({ specimen }) => specimen.differences))];
  display.test = view.choice("test", display.tests);
  const files = await Promise.all(display.sides.map(({ specimen }) => specimen.listed("differences", display.test)));
  const most = Math.max(...rangeOf(files.map((file) => file?.effect)).map(Math.abs));
  const title = `${display.test} (${files.find(Boolean).unit})`;
  const reader = (_, at) => (cell) => files[at]?.effect[cell];
  const legend = byAmount(display, title, [-most, most], reader, display.atlas.palettes.effects);
  const paints = legend.paints.map((paint, at) => (cell) => {
    const tint = paint(cell);
    return tint === display.missing || files[at].q[cell] < SIGNIFICANT ? tint : tint.with(3, display.glass);
  });
  return { ...legend, paints, note: display.glass < 1 && `Solid where q < ${SIGNIFICANT}` };
}

/** `reader(side)` gives that side's `(cell, row) => number`. */
function byAmount(display, title, [low, high], reader, palette = display.atlas.palettes.amounts) {
  const stops = palette.map((hex) => rgba(hex));
  const ramp = Array.from({ length: 64 }, (_, step) => {
    const place = (step / 64) * (stops.length - 1);
    return mix(stops[Math.floor(place)], stops[Math.floor(place) + 1], place % 1);
  });
  const shade = (value) => ramp[Math.round(clamp((value - low) / (high - low || 1), 0, 1) * 63)] ?? display.missing;
  const paints = display.sides.map(reader).map((read) => (cell, row) => shade(read(cell, row)));
  return { title, ramp, low, high, entries: [[display.missing, "no value"]], paints };
}

function rangeOf(arrays) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of arrays) {
    for (const value of values ?? [])
      if (!Number.isNaN(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return low > high ? [0, 1] : [low, high];
}

function byColumn(display, column, title, unit) {
  const having = display.sides.map((side) => side.specimen).filter((specimen) => specimen.cells[column]);
  const range = rangeOf(having.map((specimen) => specimen.cells[column]));
  return byAmount(
    display,
    unit ? `${title} (${having[0][unit]})` : title,
    range,
    ({ specimen }) =>
      (cell) =>
        specimen.cells[column]?.[cell],
  );
}

/** Each combination of genes has a colour. Probabilities and scores blend those, as if genes were independent. */
async function byGenes(display, measure) {
  const { genes, slots, glass, missing, sides, atlas } = display;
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

async function byAnswer(display) {
  const answer = (display.answer = await ask(display, view.text("sql")));
  const [title, found] = [answer.title ?? "SQL result", display.sides.map((side) => answerIn(answer, side))];
  const reader = (_, at) => (cell, row) => found[at]?.values[row];
  const legend =
    found.some(Boolean) && !answer.categories
      ? byAmount(display, title, rangeOf(found.map((one) => one?.values)), reader)
      : byCategory(display, title, answer.categories ?? [], reader, "other");
  return { ...legend, note: whereRowsAre(answer, display.sides) || legend.note };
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
