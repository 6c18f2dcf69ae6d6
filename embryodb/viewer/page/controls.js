// The side panel and the timeline. A control only changes the view, and is then set from the moment.
"use strict";

const NAMES = {
  overlay: "Overlaid, with matches",
  side: "Side by side",
  mixed: "Glass where off",
  solid: "All solid",
  glass: "All glass",
  nuclei: "Meshes",
  cells: "Meshes of whole cells",
  spheres: "Spheres",
  none: "None",
  ellipsoids: "Uncertainty ellipsoids",
};
const TURNS = { XY: [1, 0, 0, 0], XZ: [1, 0, 0, 1], YZ: [1, 1, 1, 1] }; // as quaternions
const OWN_SETTINGS = ["frame", "cell", "camera", "tree", "depth", "x", "y", "z", "channel"]; // of one specimen
const FRAME_MILLISECONDS = 80;

/** A list with nothing to choose is hidden. */
function fill(id, options, chosen) {
  const select = $(id);
  const listed = JSON.stringify(options);
  if (select.listed !== listed) select.replaceChildren(...options.map(([value, name]) => new Option(name, value)));
  Object.assign(select, { listed, value: chosen });
  select.parentElement.hidden = options.length < 2 && !["specimen", "channel"].includes(id);
}

function showControls(moment) {
  const {
    atlas,
    main: { specimen, index },
    other,
    slices,
  } = moment;
  const specimens = atlas.specimens.map(({ name }) => [name, name]);
  const named = (keys) => keys.map((key) => [key, NAMES[key]]);
  fill("specimen", specimens, specimen.name);
  fill("other", [["", "Nothing"], ...specimens.toSpliced(specimen.number, 1)], other?.specimen.name ?? "");
  fill("compare", named(moment.layouts), moment.layout);
  fill(
    "colour",
    moment.colourings.map((key) => [key, COLOURINGS[key].name]),
    moment.colouring,
  );
  fill(
    "depth",
    [0, 1, 2, 3].map((depth) => [depth, depth ? `Generation ${depth}` : "First cells"]),
    moment.depth,
  );
  fill("shape", named(moment.shapes), moment.shape);
  showGenes(moment);
  fill("surface", named(SURFACES), moment.surface);
  $("size").value = view.number("size", 1);
  $("size").parentElement.hidden = moment.shape !== "spheres";
  $("all").checked = Boolean(view.text("all"));
  $("all").parentElement.hidden = !moment.sides.some((side) => side.specimen.sampled[side.index]);
  $("timeline").hidden = specimen.frames.length < 2;
  $("history").hidden = specimen.frames.length < 2 || !specimen.size;
  $("frame").max = specimen.frames.length - 1;
  if (!page.stale) $("frame").value = index;
  $("time").value = `${specimen.time(index)} · frame ${specimen.frames[index]}`;
  $("slices").hidden = !slices;
  if (!slices) return;
  fill(
    "channel",
    slices.channels.map((name, at) => [at, name]),
    slices.channel,
  );
  $("gain").value = slices.gain;
  [..."xyz"].forEach((axis, at) => {
    const [plane, size] = [slices.planes[at], slices.shape[at]];
    $(`show-${axis}`).checked = plane >= 0;
    Object.assign($(axis), { max: size - 1, value: plane >= 0 ? plane : size >> 1 });
  });
}

function showGenes({ geneNames, genes, colouring }) {
  const listed = JSON.stringify(geneNames);
  if ($("genes").listed !== listed) {
    const box = (value) => element("input", { type: "checkbox", value });
    $("genes").replaceChildren(...geneNames.map((name) => element("label", { className: "inline" }, box(name), name)));
  }
  Object.assign($("genes"), { listed, hidden: !geneNames.length });
  for (const box of $("genes").querySelectorAll("input"))
    box.checked = COLOURINGS[colouring].genes && genes.includes(box.value);
}

function watchControls() {
  const reset = Object.fromEntries(OWN_SETTINGS.map((key) => [key, null]));
  $("specimen").onchange = ({ target }) => change({ ...reset, specimen: target.value });
  $("other").onchange = ({ target }) =>
    change({ other: target.value || null, compare: null, frame: null, camera: null });
  for (const id of ["compare", "colour", "depth", "shape", "surface", "channel"])
    $(id).onchange = () => change({ [id]: $(id).value });
  for (const id of ["size", "gain", "x", "y", "z"]) $(id).oninput = () => change({ [id]: $(id).value });
  for (const axis of "xyz")
    $(`show-${axis}`).onchange = ({ target }) => change({ [axis]: target.checked ? $(axis).value : -1 });
  $("all").onchange = ({ target }) => change({ all: target.checked ? 1 : null });
  $("frame").oninput = ({ target }) => goTo(target.valueAsNumber);
  $("genes").onchange = ({ target }) => toggleGene(target.value, target.checked);
  $("search").oninput = suggestNames;
  $("search").onchange = search;
  $("play").onclick = play;
  $("save").onclick = () => savePicture(page.stage, page.moment.main.specimen.name);
  for (const button of $("turns").children) {
    const turn = TURNS[button.textContent];
    button.onclick = () =>
      turn
        ? page.stage.move({ turn: new THREE.Quaternion(...turn).normalize() })
        : change({ camera: null, tree: null });
  }
  document.onkeydown = ({ key, target }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (key === "Escape") choose(-1);
    else if (step && !target.matches("input, select, textarea")) goTo(page.moment.main.index + step);
  };
}

/** A fourth gene takes the place of the first. */
function toggleGene(name, on) {
  const { colouring, genes } = page.moment;
  const shown = COLOURINGS[colouring].genes;
  const gene = [...(shown ? genes : []).filter((one) => one !== name), ...(on ? [name] : [])].slice(-MOST_GENES);
  change({ gene, colour: !gene.length ? null : shown ? colouring : "state" });
}

function suggestNames() {
  const typed = $("search").value.trim().toLowerCase();
  const fitting = page.moment.main.specimen.cells.names.filter((name) => name.toLowerCase().startsWith(typed));
  const shortest = [...new Set(fitting)].sort((a, b) => a.length - b.length).slice(0, 20);
  $("names").replaceChildren(...shortest.map((name) => new Option(name)));
}

function search() {
  const [{ specimen }, text] = [page.moment.main, $("search").value];
  const cell = specimen.find(text);
  if (cell < 0 && text) tell(`${specimen.name} has no cell ${text}.`);
  else choose(cell);
}

/** Start or stop the movie. Each frame waits for the one before. */
async function play() {
  const run = (page.playing = page.playing ? null : Symbol());
  const last = () => page.moment.main.specimen.frames.length - 1;
  $("play").textContent = run ? "Pause" : "Play";
  if (run && page.moment.main.index === last()) await goTo(0);
  while (run && page.playing === run) {
    const { index } = page.moment.main;
    await Promise.all([goTo(index + 1), new Promise((resolve) => setTimeout(resolve, FRAME_MILLISECONDS))]);
    if (page.playing === run && [last(), index].includes(page.moment.main.index)) play();
  }
}
