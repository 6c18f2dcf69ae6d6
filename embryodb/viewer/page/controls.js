// The side panel and the timeline. A control only changes the view, and is then set from the display.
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
const OWN_SETTINGS = "frame cell also camera tree depth x y z channel at field".split(" "); // of one specimen
const lastSlots = new Map(); // of each gene that was ticked, so that it gets its colour back
const FRAME_MILLISECONDS = 80;

/** A list with nothing to choose is hidden. */
function fill(id, options, chosen) {
  const select = $(id);
  const listed = JSON.stringify(options);
  if (select.listed !== listed) select.replaceChildren(...options.map(([value, name]) => new Option(name, value)));
  Object.assign(select, { listed, value: chosen });
  select.parentElement.hidden = options.length < 2 && !["specimen", "channel"].includes(id);
}

function showControls(display) {
  const { atlas, main, other, timed, slices } = display;
  const { specimen } = main;
  const plain = (names = []) => names.map((name) => [name, name]);
  const specimens = plain(atlas.specimens.map(({ name }) => name));
  const named = (keys) => keys.map((key) => [key, NAMES[key]]);
  fill("specimen", specimens, specimen.name);
  fill("other", [["", "Nothing"], ...specimens.toSpliced(specimen.number, 1)], other?.specimen.name ?? "");
  fill("compare", named(display.layouts), display.layout);
  fill(
    "colour",
    display.colourings.map((key) => [key, COLOURINGS[key].name]),
    display.colouring,
  );
  fill(
    "depth",
    [0, 1, 2, 3].map((depth) => [depth, depth ? `Generation ${depth}` : "First cells"]),
    display.depth,
  );
  fill("shape", named(display.shapes), display.shape);
  showGenes(display);
  fill("key", plain(display.keys), display.key);
  fill("group", [["", "None"], ...plain(display.groups)], display.group ?? "");
  fill("test", plain(display.tests), display.test);
  $("labels").checked = Boolean(view.text("labels"));
  $("labels").parentElement.hidden = !display.sides.some((side) => side.specimen.names.size);
  $("trail").value = view.number("trail", 0);
  fill("surface", named(SURFACES), display.surface);
  $("size").value = view.number("size", 1);
  $("size").parentElement.hidden = display.shape !== "spheres";
  $("all").checked = Boolean(view.text("all"));
  $("all").parentElement.hidden = !display.sides.some((side) => side.specimen.sampled[side.index]);
  const { frames } = timed.specimen;
  $("timeline").hidden = $("movie").hidden = $("trail").parentElement.hidden = frames.length < 2;
  $("frame").max = frames.length - 1;
  if (!page.stale) $("frame").value = timed.index;
  $("time").value = `${timed.specimen.time(timed.index)} · frame ${frames[timed.index]}`;
  arrange(display);
  $("slices").hidden = !slices;
  if (!slices) return;
  fill("channel", [...slices.channels.entries()], slices.channel);
  $("gain").value = slices.gain;
  [..."xyz"].forEach((axis, at) => {
    const [plane, size] = [slices.planes[at], slices.shape[at]];
    $(`show-${axis}`).checked = plane >= 0;
    Object.assign($(axis), { max: size - 1, value: plane >= 0 ? plane : size >> 1 });
  });
}

/** The image view takes the middle, and the embryo then goes above the tree. */
function arrange({ atlas, planes, main: { specimen } }) {
  const [movie, home] = [specimen.frames.length > 1, planes ? $("history") : $("middle")];
  if ($("stage").parentElement !== home) home.prepend($("stage"));
  $("review").hidden = $("keys").hidden = !atlas.editable || specimen.dropped;
  $("show-planes").checked = planes;
  $("planes").hidden = !planes;
  $("pedigree").hidden = !movie || !specimen.size;
  $("history").hidden = $("pedigree").hidden && !planes;
  $("planes").classList.toggle("still", !movie);
  $("planes").classList.toggle("flat", specimen.flat);
  for (const { figure, lag, axis } of page.planes.panels) figure.hidden = lag ? !movie : axis < 2 && specimen.flat;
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

/** Another specimen, at the same stage if the two have a common time. */
async function showSpecimen(name) {
  const { atlas, timed, main, other } = page.display;
  const reset = Object.fromEntries(OWN_SETTINGS.map((key) => [key, null]));
  const number = atlas.specimens.findIndex((entry) => entry.name === name);
  if (number < 0) throw new Error(`The page has no specimen ${name}.`);
  const pair = [timed.specimen, await Specimen.open(atlas, number)];
  const reference = await commonTarget(atlas, pair);
  const [from, to] = reference ? await Promise.all(pair.map((one) => makeSide(one, reference))) : [];
  const frame = to?.clock.length > 1 ? pair[1].frames[nearest(to.clock, from.clock[timed.index])] : null;
  const swapped = other?.specimen.name === name && { other: main.specimen.name };
  const lacks = (gene) => gene && !pair[1].geneNames.includes(gene);
  const gene = other ? page.display.slots : view.settings.getAll("gene").map((one) => (lacks(one) ? "" : one));
  await change({ ...reset, ...swapped, specimen: name, frame, group: null, gene: gene.some(Boolean) ? gene : null });
}

/** A stain brings its own time. Otherwise the time stays. */
async function compareWith(name) {
  const { atlas, main, timed } = page.display;
  const number = atlas.specimens.findIndex((entry) => entry.name === name);
  const stained = number >= 0 && (await Specimen.open(atlas, number)).kind === "fixed";
  const frame = stained || timed !== main || main.clock.length < 2 ? null : main.specimen.frames[main.index];
  await change({ other: name || null, compare: null, camera: null, frame });
}

function watchControls() {
  $("specimen").onchange = ({ target }) => busy(() => showSpecimen(target.value));
  $("other").onchange = ({ target }) => busy(() => compareWith(target.value));
  for (const id of ["compare", "colour", "depth", "shape", "surface", "channel", "group", "test"])
    $(id).onchange = () => change({ [id]: $(id).value || null });
  $("key").onchange = ({ target }) => change({ key: target.value, group: null });
  $("plane-channel").onchange = ({ target }) => change({ channel: target.value });
  for (const id of ["size", "gain", "x", "y", "z", "trail", "black", "white"])
    $(id).oninput = () => change({ [id]: $(id).value });
  for (const axis of "xyz")
    $(`show-${axis}`).onchange = ({ target }) => change({ [axis]: target.checked ? $(axis).value : -1 });
  $("show-planes").onchange = ({ target }) => change({ planes: Number(target.checked) });
  $("labels").onchange = ({ target }) => change({ labels: target.checked ? 1 : null });
  $("all").onchange = ({ target }) => change({ all: target.checked ? 1 : null });
  $("frame").oninput = ({ target }) => goTo(target.valueAsNumber);
  $("genes").onchange = ({ target }) => toggleGene(target.value, target.checked);
  $("search").oninput = ({ inputType }) =>
    inputType && inputType !== "insertReplacementText" ? suggestNames() : search();
  $("search").onkeydown = ({ key, shiftKey }) => {
    if (key === "Enter") search(shiftKey);
  };
  $("play").onclick = play;
  $("save").onclick = savePicture;
  $("save-tree").onclick = saveTree;
  $("movie").onclick = () => busy(saveMovie);
  for (const button of $("turns").children) {
    const turn = TURNS[button.textContent];
    button.onclick = () =>
      turn
        ? page.stage.move({ turn: new THREE.Quaternion(...turn).normalize() })
        : change({ camera: null, tree: null });
  }
  document.onkeydown = (event) => {
    const [step, plane] = [{ ArrowLeft: -1, ArrowRight: 1 }[event.key], { ArrowUp: -1, ArrowDown: 1 }[event.key]];
    if (event.key === "Escape") return void (review.picking ? tell("") : choose(-1));
    if (event.altKey || event.metaKey || event.target.matches("input:not([type=checkbox]), select, textarea")) return;
    if (step) goTo(page.display.timed.index + step);
    if (!plane || !page.display.planes) return;
    event.preventDefault();
    page.planes.step(2, plane);
  };
}

/** A gene takes the colour that it had, or else the first that is free. A fourth takes the place of the first. */
function toggleGene(name, on) {
  const { colouring, slots } = page.display;
  const shown = COLOURINGS[colouring].genes;
  const gene = range(0, MOST_GENES).map((at) => (shown && colouring !== "level" && slots[at]) || "");
  gene.forEach((one, at) => one && lastSlots.set(one, at));
  const promised = new Set(lastSlots.values());
  const free = [lastSlots.get(name), ...gene.keys()].filter((at) => gene[at] === "");
  const unpromised = free.find((at) => at === lastSlots.get(name) || !promised.has(at));
  if (on) gene[unpromised ?? free[0] ?? 0] = name;
  else gene[gene.indexOf(name)] = "";
  while (gene.at(-1) === "") gene.pop();
  change({ gene, colour: !gene.length ? null : shown ? colouring : "state" });
}

function suggestNames() {
  const typed = $("search").value.trim().toLowerCase();
  const fitting = page.display.main.specimen.cells.names.filter((name) => name.toLowerCase().startsWith(typed));
  const shortest = [...new Set(fitting)].sort((a, b) => a.length - b.length).slice(0, 20);
  $("names").replaceChildren(...shortest.map((name) => new Option(name)));
}

/** With Shift, it is a further clone. */
function search(also = false) {
  const [{ specimen }, text] = [page.display.main, $("search").value];
  const cell = specimen.find(text);
  if (cell < 0 && text) tell(`${specimen.name} has no cell ${text}.`);
  else if (also) chooseAlso(cell);
  else visit(cell);
}

/** Start or stop the movie. Each frame waits for the one before. */
async function play() {
  const run = (page.playing = page.playing ? null : Symbol());
  const last = () => page.display.timed.specimen.frames.length - 1;
  $("play").textContent = run ? "Pause" : "Play";
  if (run && page.display.timed.index === last()) await goTo(0);
  while (run && page.playing === run) {
    const { index } = page.display.timed;
    await Promise.all([goTo(index + 1), sleep(FRAME_MILLISECONDS)]);
    if (page.playing === run && [last(), index].includes(page.display.timed.index)) play();
  }
}
