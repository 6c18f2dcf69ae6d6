// What else the chosen cell may be matched to, and where else its nucleus may come from, with the probabilities.
"use strict";

const asked = { wanted: null, shown: null, links: [], pending: false };

/** Sets `page.choices`. Each has its `text` and `probability`, and the `edit` that would make it so. */
function showCandidates(display) {
  const { main, cell, reference, atlas } = display;
  const row = chosenRow(display);
  const editable = atlas.editable && !main.specimen.dropped;
  asked.wanted = editable && row >= 0 && !page.playing ? `${main.specimen.commit} ${main.specimen.name} ${row}` : null;
  const waiting = asked.wanted && asked.wanted !== asked.shown; // so that no number changes under the finger
  if (waiting && !asked.pending) busy(() => loadLinks(main.specimen, row));
  const links = asked.wanted && !waiting ? asked.links.map((one) => linkChoice(one, main, row)) : [];
  const matches = (cell >= 0 && !waiting ? main.candidates(cell) : []).map(([partner, probability], rank) => ({
    text: `Is ${reference.label(partner)} in ${reference.name}`,
    probability,
    current: !rank,
    edit: { action: "match", rows: [main.specimen.cells.start[cell]], target: reference.name, cell: partner },
  }));
  page.choices = (review.shown?.kind === "match" ? [...matches, ...links] : [...links, ...matches]).slice(0, 9);
  const line = ({ text, probability, current, edit }, at) =>
    element(
      "li",
      { ...(editable && pressable(() => submit(edit))), ariaCurrent: current },
      element("kbd", {}, editable ? at + 1 : ""),
      element("span", {}, text),
      element("output", {}, hundredths(probability)),
    );
  $("candidates").replaceChildren(...page.choices.map(line));
}

const hundredths = (value) => (value < 0.005 ? "< 0.01" : value.toFixed(2));

/** The row of the chosen cell's nucleus in this frame, or -1. */
const chosenRow = ({ main: { frame }, cell }) => frame.row[frame.cell.indexOf(cell)] ?? -1;

/** One request at a time, so that stepping through frames does not queue up work. */
async function loadLinks(specimen, row) {
  const { wanted } = Object.assign(asked, { pending: true });
  let candidates = [];
  try {
    ({ candidates } = await specimen.post("candidates", JSON.stringify({ rows: [row] })));
  } finally {
    Object.assign(asked, { shown: wanted, links: candidates, pending: false });
  }
  showCandidates(page.display);
  await page.planes.refresh();
}

function linkChoice({ kind, nuclei, probability, current }, { specimen, index }, row) {
  const [source, sister] = nuclei;
  const name = ({ cell, index: then }, usual = index - 1) =>
    specimen.label(cell) + (then !== usual ? ` of frame ${specimen.frames[then]}` : "");
  const [text, edit] = {
    move: () => [`Comes from ${name(source)}`, { action: "link", rows: [source.row, row] }],
    division: () => [
      `Daughter of ${name(source)}, with ${name(sister, index)}`,
      { action: "divide", rows: [source.row, row, sister.row] },
    ],
    start: () => [
      "Starts a track",
      current ? { action: "accept", rows: [row], kind: "link" } : { action: "cut", rows: [row] },
    ],
    spurious: () => ["Is no nucleus", { action: "delete", rows: [row] }],
  }[kind]();
  return { text, edit, nuclei, probability, current };
}
