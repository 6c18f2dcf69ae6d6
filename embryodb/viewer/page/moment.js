// Works out what the view asks for, and loads it: one or two sides, each a specimen in one frame.
"use strict";

const SURFACES = ["mixed", "solid", "glass"];
const MESHED_NUCLEI = 1000; // with more in a frame, spheres are the default

async function loadMoment(atlas) {
  const names = atlas.specimens.map((entry) => entry.name);
  const usual = Math.max(
    0,
    atlas.specimens.findIndex((entry) => entry.canonical),
  );
  const [first, second] = ["specimen", "other"].map((key) => names.indexOf(view.text(key)));
  if (first < 0 && view.text("specimen")) tell(`There is no specimen ${view.text("specimen")}.`);
  const numbers = new Set([first < 0 ? usual : first, second].filter((number) => number >= 0));
  const specimens = await Promise.all([...numbers].map((number) => Specimen.open(atlas, number)));
  const reference = await commonTarget(atlas, specimens);
  const sides = await Promise.all(specimens.map((specimen) => makeSide(specimen, reference)));
  const [main, other] = sides;
  const layouts = !other ? [] : reference ? ["overlay", "side"] : ["side"];
  if (other && sides.every((side) => side.specimen.kind !== "fixed")) layouts.reverse();
  const moment = { atlas, sides, main, other, reference, layouts, layout: view.choice("compare", layouts) };
  moment.aligned = Boolean(other && reference);

  chooseFrames(moment);
  chooseShape(moment);
  moment.cell = main.specimen.find(view.text("cell"));
  moment.depth = Math.round(
    view.number("depth", (other && reference ? reference : founderSource(main, moment)).depth, 0, 3),
  );
  await Promise.all([...sides.map((side) => loadFrame(side, moment)), loadSlices(moment)]);
  return moment;
}

/** The specimen in whose space and time all can be shown. For one alone, the first that it is registered to. */
async function commonTarget(atlas, specimens) {
  const reach = specimens.map((one) => (specimens.length > 1 ? [one.number, ...one.targets] : one.targets));
  const number = reach[0].find((number) => reach.at(-1).includes(number));
  return number === undefined ? null : Specimen.open(atlas, number);
}

async function makeSide(specimen, reference) {
  const matches = reference && reference !== specimen ? await specimen.load(`matches-${reference.number}`) : null;
  /** The reference's cell that one of this specimen's is, or -1. */
  const common = (cell) => (!matches ? cell : matches.probability[cell] >= SURE ? matches.cell[cell] : -1);
  return { specimen, matches, common, clock: matches?.times ?? specimen.times };
}

/** The specimen whose founders colour a side. A stain has no lineage, and two embryos should look alike. */
function founderSource({ specimen, matches }, { aligned, reference }) {
  return matches && (aligned || specimen.kind === "fixed") ? reference : specimen;
}

/** The other side shows its frame nearest in common time. It is absent if its movie does not reach that far. */
function chooseFrames({ main, other, aligned }) {
  const { frames, counts } = main.specimen;
  const stained = other?.specimen.kind === "fixed" && aligned;
  const usual = stained
    ? nearest(main.clock, other.clock[0])
    : nearest(
        counts,
        counts.reduce((a, b) => Math.max(a, b)),
      );
  main.index = nearest(frames, view.number("frame", frames[usual]));
  if (!other) return;
  const [now, { clock }] = [main.clock[main.index], other];
  other.index = nearest(clock, now);
  const step = (clock.at(-1) - clock[0]) / (clock.length - 1);
  other.absent = clock.length > 1 && (now < clock[0] - step || now > clock.at(-1) + step);
}

function chooseShape(moment) {
  const { specimen } = moment.main;
  const meshes = moment.aligned ? [] : specimen.meshes;
  const few = specimen.counts.every((count) => count <= MESHED_NUCLEI);
  moment.shapes = few ? [...meshes, "spheres"] : ["spheres", ...meshes];
  if (moment.sides.some((side) => side.specimen.canonical)) moment.shapes.push("ellipsoids");
  if (specimen.image) moment.shapes.push("none");
  moment.shape = view.choice("shape", moment.shapes);
  moment.surface = view.choice("surface", SURFACES);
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
  const placed =
    aligned && side.matches ? side.frame.moved[reference.number] : { position: side.frame.position, scale: 1 };
  side.absent ||= !placed;
  Object.assign(side, placed, { count: side.absent ? 0 : side.frame.cell.length });
}

/** Slices are in the specimen's own space, so they go where it is moved. With no nuclei, one is on by default. */
async function loadSlices(moment) {
  const { specimen, index, matches } = moment.main;
  const { image } = specimen;
  if (!image || (moment.aligned && matches)) return;
  const usual = [-1, -1, specimen.size ? -1 : image.shape[2] >> 1];
  const planes = [..."xyz"].map((axis, at) => Math.round(view.number(axis, usual[at], -1, image.shape[at] - 1)));
  const channel = Math.round(view.number("channel", image.nuclei, 0, image.channels.length - 1));
  const pixels = planes.some((plane) => plane >= 0) && (await specimen.load(`image-${index}-${channel}`));
  moment.slices = { ...image, planes, channel, pixels, gain: view.number("gain", 1, 0.5, 5) };
}
