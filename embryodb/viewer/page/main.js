// Starts the page, and redraws it from the view. `aria-busy` on the body says when it is up to date.
"use strict";

const page = { atlas: null, moment: null, stage: null, tree: null };

function change(settings) {
  tell("");
  view.set({ specimen: page.moment?.main.specimen.name, ...settings });
  return update();
}

function goTo(index, more = {}) {
  const { frames } = page.moment.main.specimen;
  return change({ frame: frames[clamp(index, 0, frames.length - 1)], ...more });
}

/** Choose a cell, or none with -1. Time moves only if nothing of its clone would be in sight. */
function choose(cell, index = null) {
  const { specimen, frame, index: now } = page.moment.main;
  if (cell < 0) return change({ cell: null });
  const { first, last, end } = specimen.cells;
  const seen = index === null && frame.cell.some((one) => one >= cell && one < end[cell]);
  return goTo(seen ? now : clamp(index ?? now, first[cell], last[cell]), { cell: specimen.key(cell) });
}

/** Changes that come while data load are drawn together afterwards. */
function update() {
  page.stale = true;
  document.body.ariaBusy = true;
  return (page.updating ??= (async () => {
    while (page.stale) {
      page.stale = false;
      await redraw().catch((error) => tell(error.message));
    }
    page.updating = null;
    document.body.ariaBusy = false;
  })());
}

async function redraw() {
  const moment = await loadMoment(page.atlas);
  await colour(moment);
  showControls(moment);
  page.moment = moment;
  page.stage.show(moment);
  showCaptions(moment);
  showLegend(moment);
  await Promise.all([showDetails(moment), $("history").hidden || showCharts(moment)]);
  page.tree.show(moment);
}

async function start() {
  page.atlas = await load("atlas");
  page.stage = new Stage($("embryo"));
  page.tree = new Tree($("tree"));
  document.title = `${page.atlas.title} · embryodb`;
  $("title").textContent = page.atlas.title;
  watchServed(page.atlas);
  onhashchange = () => {
    view.readAddress();
    return update();
  };
  onresize = $("sql").ontoggle = update;
  await onhashchange();
  watchControls();
  watchStage(page.stage);
  watchTree(page.tree);
}

start().catch((error) => tell(error.message));
