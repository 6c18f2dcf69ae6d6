// The chosen cell: its ancestors, its clone and its values.
"use strict";

const LISTED_GENES = 12; // each is a file to load

async function showDetails(moment) {
  const { main, cell } = moment;
  const { specimen } = main;
  if (cell >= 0) {
    const link = (one, words = specimen.label(one)) => element("button", { onclick: () => choose(one) }, words);
    const line = specimen.ancestors(cell).flatMap((one) => [link(one), "›"]);
    const facts = [...cellFacts(moment), ...(await nucleusFacts(moment))].filter(Boolean);
    $("details").replaceChildren(
      element("header", {}, ...line.slice(-60), element("h2", {}, specimen.label(cell)), link(-1, "Clear")),
      element(
        "dl",
        {},
        ...facts.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))),
      ),
    );
  } else {
    $("details").replaceChildren(
      element("p", {}, "Click a cell to see its ancestors, clone and values. Drag to turn, Shift-drag to move."),
    );
  }
}

function cellFacts({ main: { specimen, matches, frame }, cell, reference }) {
  const { first, last, end, generation, presence, spread, timing } = specimen.cells;
  const alive = frame.cell.filter((one) => one >= cell && one < end[cell]).length;
  const matched =
    matches?.cell[cell] >= 0
      ? `${reference.label(matches.cell[cell])}, p = ${matches.probability[cell].toFixed(2)}`
      : "none";
  const movie = specimen.times.length > 1;
  return [
    movie && ["Generation", generation[cell]],
    movie && ["Life", `${figure(specimen.times[first[cell]])} to ${specimen.time(last[cell])}`],
    movie && ["Clone", `${counted(end[cell] - cell, "cell")}, ${figure(alive)} now`],
    presence && ["Presence", figure(presence[cell])],
    spread?.[cell] >= 0 && ["SD of position", `${figure(spread[cell])} ${specimen.lengthUnit}`],
    timing?.[cell] >= 0 && ["SD of division", `${figure(timing[cell])} ${specimen.timeUnit}`],
    matches && [`Match in ${reference.name}`, matched],
  ];
}

/** Of the cell's nucleus in this frame. Outside its life, genes are those of its first or last nucleus. */
async function nucleusFacts({ main: { specimen, frame, index }, cell, genes, atlas, answer }) {
  const { start, first } = specimen.cells;
  const at = frame.cell.indexOf(cell);
  const early = index < first[cell];
  const row = at >= 0 ? frame.row[at] : early ? start[cell] : start[cell + 1] - 1;
  const when = at >= 0 ? "" : early ? " at its birth" : " at its end";
  const names = [...new Set([...genes, ...specimen.geneNames])].slice(0, LISTED_GENES);
  const files = await Promise.all(names.map((name) => specimen.gene(name)));
  const values = files.map((file, which) => {
    if (!file || file.percent[row] === UNKNOWN) return null;
    const level = (file.percent[row] / 100).toFixed(2);
    return [names[which] + when, file.state ? `p = ${level}, ${atlas.evidence[file.evidence[row]]}` : `score ${level}`];
  });
  const result = answer?.values?.[row];
  return [
    at >= 0 && [
      "x, y, z",
      `${Array.from(frame.position.subarray(3 * at, 3 * at + 3), figure).join(", ")} ${specimen.lengthUnit}`,
    ],
    ...values,
    Number.isFinite(result) && [(answer.title ?? "SQL") + when, answer.categories?.[result] ?? figure(result)],
  ];
}
