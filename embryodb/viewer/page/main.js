// Starts the page, and redraws it from the view. `aria-busy` on the body says when it is up to date.
"use strict";

const page = { atlas: null, display: null, stage: null, tree: null, planes: null, tasks: 0 };
const CLOSE_UP = { zoom: 2, leaves: 40 }; // of the embryo and the tree, for a row of a list

/** Runs a task, shows its error, and keeps the page busy until it ends. */
async function busy(task) {
  document.body.ariaBusy = ++page.tasks > 0;
  try {
    return await task();
  } catch (error) {
    tell(error.message);
  } finally {
    document.body.ariaBusy = --page.tasks > 0;
  }
}

function change(settings) {
  tell("");
  if (!view.text("specimen")) view.set({ specimen: page.display?.main.specimen.name });
  view.set({ specimen: page.display?.main.specimen.name, ...settings }, true);
  return update();
}

/** Go to a frame of the side that the timeline drives. */
function goTo(index, more = {}) {
  const { frames } = page.display.timed.specimen;
  return change({ frame: frames[clamp(index, 0, frames.length - 1)], ...more });
}

/** Choose a cell, or none with -1. Time moves only if nothing of its clone would be in sight. */
function choose(cell, index = null) {
  const { main, timed } = page.display;
  if (cell < 0) return change({ cell: null, also: null });
  const { first, last, end } = main.specimen.cells;
  const chosen = { cell: main.specimen.key(cell), at: null };
  const seen = index === null && main.frame.cell.some((one) => one >= cell && one < end[cell]);
  if (seen || timed !== main || main.clock.length < 2) return change(chosen);
  return goTo(clamp(index ?? main.index, first[cell], last[cell]), chosen);
}

/** Add a further clone to the chosen one, or take it away again. */
function chooseAlso(cell) {
  const { main, clones } = page.display;
  if (cell < 0 || !clones.length) return choose(cell);
  const others = clones.includes(cell) ? clones.filter((one) => one !== cell) : [...clones, cell];
  const [first = null, ...also] = others.map((one) => main.specimen.key(one));
  return change({ cell: first, also });
}

/** Choose a cell, and bring the slices, the camera and the tree to it: closely, or as far as they must. */
function visit(cell, index = null, closely = false) {
  return busy(async () => {
    await choose(cell, index);
    const { main, slices } = page.display;
    const centre = cell >= 0 && centreOfClone(main, cell, main.position);
    if (!centre) return;
    page.stage.reveal(centre, closely && CLOSE_UP.zoom);
    page.tree.reveal(cell, closely && CLOSE_UP.leaves);
    const cut = [0, 1, 2].filter((axis) => slices?.planes[axis] >= 0);
    for (const axis of cut) view.set({ ["xyz"[axis]]: planeAt(slices, axis, centre[axis]) });
    if (cut.length) await update();
  });
}

/** Changes that come while data load are drawn together afterwards. */
function update() {
  page.stale = true;
  return (page.updating ??= busy(async () => {
    while (page.stale) {
      page.stale = false;
      await redraw().catch((error) => tell(error.message));
    }
    page.updating = null;
  }));
}

async function redraw() {
  const display = await loadDisplay(page.atlas);
  await colour(display);
  showControls(display);
  page.display = display;
  showCandidates(display);
  page.stage.show(display);
  showCaptions(display);
  showLegend(display);
  showReview(display);
  await Promise.all([showDetails(display), page.planes.show(display), showCharts(display)]);
  page.tree.show(display);
}

async function loadAtlas() {
  loaded.delete("atlas.js");
  page.atlas = await load("atlas");
}

async function start() {
  await loadAtlas();
  page.stage = new Stage($("embryo"));
  page.tree = new Tree($("tree"));
  page.planes = new Planes($("planes"));
  document.title = `${page.atlas.title} · embryodb`;
  $("title").textContent = page.atlas.title;
  watchSql(page.atlas);
  watchDrops(page.atlas);
  onhashchange = () => {
    tell("");
    view.readAddress();
    return update();
  };
  onresize = $("sql").ontoggle = update;
  await onhashchange();
  watchControls();
  watchStage(page.stage);
  watchTree(page.tree);
  watchPlanes(page.planes);
  if (page.atlas.editable) watchProofreading();
}

busy(start);
