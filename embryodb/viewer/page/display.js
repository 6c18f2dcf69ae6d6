// Works out the display that the view asks for, and loads it: one or two sides, each a specimen in one frame.
"use strict";

const SURFACES = ["mixed", "solid", "glass"];
const LONGEST_TRAIL = 30; // frames
const MESHED_NUCLEI = 1000; // with more in a frame, spheres are the default

async function loadDisplay(atlas) {
  const names = atlas.specimens.map((entry) => entry.name);
  const usual = Math.max(
    0,
    atlas.specimens.findIndex((entry) => entry.canonical !== atlas.editable),
  );
  const [first, second] = ["specimen", "other"].map((key) => names.indexOf(view.text(key)));
  for (const name of [view.text("specimen"), view.text("other")])
    if (name && !names.includes(name)) tell(`There is no specimen ${name}.`);
  const numbers = new Set([first < 0 ? usual : first, second].filter((number) => number >= 0));
  const specimens = await Promise.all([...numbers].map((number) => Specimen.open(atlas, number)));
  const reference = await commonTarget(atlas, specimens);
  const sides = await Promise.all(specimens.map((specimen) => makeSide(specimen, reference)));
  const [main, other] = sides;
  const layouts = !other ? [] : reference ? ["overlay", "side"] : ["side"];
  if (other && sides.every((side) => side.specimen.kind !== "fixed")) layouts.reverse();
  const display = { atlas, sides, main, other, reference, layouts, layout: view.choice("compare", layouts) };
  display.aligned = Boolean(other && reference);

  chooseFrames(display);
  chooseShape(display);
  chooseCells(display);
  display.planes =
    main.specimen.placed && view.number("planes", Number(atlas.editable && !main.specimen.canonical)) > 0;
  display.depth = Math.round(
    view.number("depth", (other && reference ? reference : founderSource(main, display)).depth, 0, 3),
  );
  await Promise.all([...sides.map((side) => loadFrame(side, display)), loadSlices(display), loadGroup(display)]);
  return display;
}

/** The specimen in whose space and time all can be shown. For one alone, the first that it is registered to. */
async function commonTarget(atlas, specimens) {
  const reach = specimens.map((one) => (specimens.length > 1 ? [one.number, ...one.targets] : one.targets));
  const number = reach[0].find((number) => reach.at(-1).includes(number));
  return number === undefined ? null : Specimen.open(atlas, number);
}

async function makeSide(specimen, reference) {
  const matches = reference && reference !== specimen ? await specimen.load(`matches-${reference.number}`) : null;
  /** The reference's cell that one of this specimen's most likely is, or -1; and the same only if that is sure. */
  const best = (cell) => (matches ? matches.cell[cell] : cell);
  const common = (cell) => (!matches || matches.probability[cell] >= SURE ? best(cell) : -1);
  /** Pairs of a cell of the reference and its probability, likeliest first. */
  const candidates = (cell) => {
    const { cell: own, target_cell: target, probability } = matches?.all ?? { cell: [] };
    return own.includes(cell)
      ? range(own.indexOf(cell), own.lastIndexOf(cell) + 1).map((at) => [target[at], probability[at]])
      : [];
  };
  return { specimen, matches, best, common, candidates, clock: matches?.times ?? specimen.times };
}

/** The main specimen's cell that is matched to one of the other side, or else to a relative of it; or -1. */
function counterpart(side, cell, { main, reference }) {
  const common = reference ? side.best(cell) : -1;
  if (!main.matches || common < 0) return common;
  const own = [...main.frame.cell].sort((a, b) => main.matches.probability[b] - main.matches.probability[a]);
  return (
    own.find((one) => main.best(one) === common) ?? own.find((one) => reference.related(main.best(one), common)) ?? -1
  );
}

/** `cell` is the chosen one, or -1, and `clones` has any further ones after it. */
function chooseCells(display) {
  const { specimen } = display.main;
  const keys = [view.text("cell"), ...view.settings.getAll("also")].filter(Boolean);
  for (const key of keys) if (specimen.find(key) < 0) tell(`${specimen.name} has no cell ${key}.`);
  display.clones = [...new Set(keys.map((key) => specimen.find(key)))].filter((cell) => cell >= 0);
  display.cell = display.clones[0] ?? -1;
}

/** The mean of some positions of the frame, over a cell's line or only its own nucleus; or null. */
function centreOfClone({ specimen, frame }, cell, position, alone = false) {
  const own = [...frame.cell.keys()].filter((at) =>
    alone ? frame.cell[at] === cell : specimen.related(frame.cell[at], cell),
  );
  if (!own.length || !position) return null;
  return [0, 1, 2].map((axis) => own.reduce((sum, at) => sum + position[3 * at + axis], 0) / own.length);
}

/** Adds the annotation's `key` and the value that is the lit `group`, and to each side its `annotation`. */
async function loadGroup(display) {
  display.keys = [...new Set(display.sides.flatMap(({ specimen }) => specimen.annotations))];
  display.key = view.choice("key", display.keys.includes("tissue") ? ["tissue", ...display.keys] : display.keys);
  for (const side of display.sides) side.annotation = await side.specimen.listed("annotations", display.key);
  display.groups = [...new Set(display.sides.flatMap((side) => side.annotation?.values ?? []))];
  display.group = view.choice("group", [null, ...display.groups]);
  if (view.text("group") && !display.group) tell(`No cell has the annotation ${view.text("group")}.`);
}

/** The specimen whose founders colour a side. A stain has no lineage, and two embryos should look alike. */
function founderSource({ specimen, matches }, { aligned, reference }) {
  return matches && (aligned || specimen.kind === "fixed") ? reference : specimen;
}

/**
 * The timeline drives the `timed` side, which is the main one unless that is a stain and the other a movie. The
 * rest shows its frame nearest in common time, and is absent if its movie does not reach that far.
 */
function chooseFrames(display) {
  const { sides, main, aligned } = display;
  const timed = (display.timed = sides.find((side) => side.clock.length > 1) ?? main);
  const other = sides.find((side) => side !== timed);
  const { frames, counts } = timed.specimen;
  const stained = other?.specimen.kind === "fixed" && aligned;
  const fullest = counts.reduce((a, b) => Math.max(a, b));
  const usual = stained ? nearest(timed.clock, other.clock[0]) : counts.indexOf(fullest);
  timed.index = nearest(frames, view.number("frame", frames[usual]));
  if (!other) return;
  const [now, { clock }] = [timed.clock[timed.index], other];
  other.index = nearest(clock, now);
  const step = (clock.at(-1) - clock[0]) / (clock.length - 1);
  other.absent = clock.length > 1 && (now < clock[0] - step || now > clock.at(-1) + step);
}

function chooseShape(display) {
  const { specimen } = display.main;
  const meshes = display.aligned ? [] : specimen.meshes;
  const few = specimen.counts.every((count) => count <= MESHED_NUCLEI);
  display.shapes = few ? [...meshes, "spheres"] : ["spheres", ...meshes];
  if (display.sides.some((side) => side.specimen.canonical)) display.shapes.push("ellipsoids");
  if (specimen.image) display.shapes.push("none");
  display.shape = view.choice("shape", display.shapes);
  display.surface = view.choice("surface", SURFACES);
}

/** Of a very full frame a sample will do, unless all is asked for or is needed to count a clone or matches. */
async function loadFrame(side, { aligned, reference, shape, cell, layout }) {
  const { specimen, index } = side;
  const meshed = specimen.meshes.includes(shape);
  side.sampled = specimen.sampled[index] && !(view.text("all") || meshed || cell >= 0 || layout === "overlay");
  [side.frame, side.mesh] = await Promise.all([
    specimen.load(`${side.sampled ? "sample" : "frame"}-${index}`),
    meshed && specimen.load(`${shape}-${index}`),
  ]);
  const placed = (frame) =>
    aligned && side.matches ? frame.moved[reference.number] : { position: frame.position, scale: 1 };
  side.absent ||= !placed(side.frame) || !specimen.placed;
  Object.assign(side, placed(side.frame), { count: side.absent ? 0 : side.frame.cell.length });
  const trail = side.sampled ? 0 : Math.round(view.number("trail", 0, 0, LONGEST_TRAIL));
  const earlier = await Promise.all(range(Math.max(index - trail, 0), index).map((at) => specimen.load(`frame-${at}`)));
  side.trail = [...earlier, side.frame].filter(placed).map((frame) => ({ ...frame, ...placed(frame) }));
}

/** Slices are in the specimen's own space, so they go where it is moved. With no nuclei, one is on by default. */
async function loadSlices(display) {
  const { specimen, index, matches } = display.main;
  const { image } = specimen;
  if (!image) return;
  const channel = (display.channel = Math.round(view.number("channel", image.nuclei, 0, image.channels.length - 1)));
  if (display.aligned && matches) return;
  const usual = [-1, -1, specimen.size ? -1 : image.shape[2] >> 1];
  const planes = [..."xyz"].map((axis, at) => Math.round(view.number(axis, usual[at], -1, image.shape[at] - 1)));
  const pixels = planes.some((plane) => plane >= 0) && (await specimen.load(`image-${index}-${channel}`));
  display.slices = { ...image, planes, channel, pixels, gain: view.number("gain", 1, 0.5, 5) };
}
