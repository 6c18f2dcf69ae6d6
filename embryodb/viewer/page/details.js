// The chosen cell: its ancestors, its clone and its values.
"use strict";

const LISTED_GENES = 12; // each is a file to load
const LISTED_KEYS = 8; // of annotations, likewise

async function showDetails(display) {
  const { main, cell } = display;
  const { specimen } = main;
  if (cell < 0) {
    const hint = "Click a cell for its ancestors, clone and values, and Shift-click another. Drag to turn.";
    return $("details").replaceChildren(element("p", {}, hint));
  }
  const link = (one, words = specimen.label(one)) => element("button", { onclick: () => visit(one) }, words);
  const line = element(
    "nav",
    {},
    ...specimen
      .ancestors(cell)
      .slice(-60)
      .flatMap((one) => [link(one), "›"]),
  );
  const values = await Promise.all([nucleusValues(display), annotationFacts(display)]);
  const facts = [...values.flat(), ...matchFacts(display), ...cellFacts(display)].filter(Boolean);
  const entry = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  $("details").replaceChildren(
    element("header", {}, line, element("h2", {}, specimen.label(cell)), link(-1, "Clear")),
    element("dl", {}, ...facts.map(entry)),
  );
  line.scrollLeft = line.scrollWidth;
}

function cellFacts({ main: { specimen, frame }, cell }) {
  const { first, last, end, generation, presence, spread, timing } = specimen.cells;
  const alive = frame.cell.filter((one) => one >= cell && one < end[cell]).length;
  const [movie, at] = [specimen.times.length > 1, frame.cell.indexOf(cell)];
  return [
    movie && ["Generation", generation[cell]],
    movie && ["Life", `${figure(specimen.times[first[cell]])} to ${specimen.time(last[cell])}`],
    movie && ["Clone", `${counted(end[cell] - cell, "cell")}, ${figure(alive)} now`],
    presence && ["Presence", figure(presence[cell])],
    spread?.[cell] >= 0 && ["SD of position", `${figure(spread[cell])} ${specimen.lengthUnit}`],
    timing?.[cell] >= 0 && ["SD of division", `${figure(timing[cell])} ${specimen.timeUnit}`],
    at >= 0 && [
      "x, y, z",
      `${Array.from(frame.position.subarray(3 * at, 3 * at + 3), figure).join(", ")} ${specimen.lengthUnit}`,
    ],
  ];
}

/** Its match in the target; or, if it is in the target, the other specimen's cells that are matched to it. */
function matchFacts({ main, other, cell, reference }) {
  const said = (specimen, pairs) => [
    `Match in ${specimen.name}`,
    pairs.map(([one, chance]) => `${specimen.label(one)}, probability ${chance.toFixed(2)}`).join("; ") || "none",
  ];
  if (main.matches) return [said(reference, main.candidates(cell).slice(0, 1))];
  if (!other?.matches) return [];
  const { cell: best, probability } = other.matches;
  const own = [...best.keys()].filter((one) => best[one] === cell);
  return [
    said(
      other.specimen,
      own.slice(0, 3).map((one) => [one, probability[one]]),
    ),
  ];
}

async function annotationFacts({ main: { specimen }, cell }) {
  const keys = specimen.annotations.slice(0, LISTED_KEYS);
  const files = await Promise.all(keys.map((key) => specimen.listed("annotations", key)));
  return files.map(({ values, value, share }, at) => {
    const part = share[cell] < 0.995 ? `, ${Math.round(100 * share[cell])}% of its clone` : "";
    return value[cell] >= 0 && [keys[at], values[value[cell]] + part];
  });
}

/** Of the cell's nucleus in this frame. Outside its life, they are those of its first or last nucleus. */
async function nucleusValues({ main, cell, genes, atlas, answer, test }) {
  const { specimen, frame, index } = main;
  const { start, first } = specimen.cells;
  const at = frame.cell.indexOf(cell);
  const early = index < first[cell];
  const row = at >= 0 ? frame.row[at] : early ? start[cell] : start[cell + 1] - 1;
  const when = at >= 0 || !specimen.placed ? "" : early ? " at its birth" : " at its end";
  const describe = async (name) => {
    const [file, levels] = await Promise.all([specimen.gene(name), specimen.gene(name, ["levels"])]);
    if (!file || file.percent[row] === UNKNOWN) return null;
    const [share, evidence] = [(file.percent[row] / 100).toFixed(2), atlas.evidence[file.evidence?.[row]]];
    if (!file.state) return [name + when, `score ${share}`];
    if (evidence === "prior") return [name + when, "no evidence"];
    const level = Number.isFinite(levels?.level[row])
      ? `, level ${figure(levels.level[row])} ± ${figure(levels.sd[row])}`
      : "";
    return [`${name}${when} (${evidence})`, `${file.state[row] ? "on" : "off"}, probability ${share}${level}`];
  };
  const names = [...new Set([...genes, ...specimen.geneNames])].slice(0, LISTED_GENES);
  const result = answerIn(answer, main)?.values[row];
  const { effect, q } = (test && (await specimen.listed("differences", test))) ?? {};
  return [
    Number.isFinite(result) && [(answer.title ?? "SQL") + when, answer.categories?.[result] ?? figure(result)],
    Number.isFinite(effect?.[cell]) && [
      test,
      `${figure(effect[cell])}, q ${q[cell] >= 0 ? figure(q[cell]) : "unknown"}`,
    ],
    ...(await Promise.all(names.map(describe))),
  ];
}
