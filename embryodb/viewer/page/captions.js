// What is written on the 3D picture.
"use strict";

const MOST_LABELS = 400;
const SIDES = [
  ["A", "P"],
  ["L", "R"],
  ["V", "D"],
]; // at the two ends of anatomical x, y and z

function swatch(colour) {
  const made = element("i");
  made.style.background = css(colour);
  return made;
}

/** It lists only the colours that are in the picture. */
function showLegend({ legend: { title, note, entries, ramp, low, high, blended }, shape, sides }) {
  const row = (...children) => element("div", { className: "inline" }, ...children);
  const text = (words) => element("span", {}, words);
  const steps = ramp?.filter((_, at) => at % 2).map(swatch);
  const amounts = ramp
    ? [row(text(figure(low)), element("div", { className: "ramp" }, ...steps), text(figure(high)))]
    : [];
  const any = (flag) => sides.some((side) => side[flag]);
  const used = entries.filter(([colour]) => blended?.includes(colour) || sides.some((side) => side.used?.has(colour)));
  const notes = [
    note,
    any("faded") && "Other cells are faded",
    any("rare") && `Cells that under ${100 * USUALLY_PRESENT}% of embryos have are glass`,
    shape === "ellipsoids" && "Ellipsoids reach one SD between embryos; a dot has none",
  ];
  $("legend").replaceChildren(
    element("b", {}, title),
    element(
      "div",
      { className: "entries" },
      ...amounts,
      ...used.map(([colour, name]) => row(swatch(colour), text(name))),
    ),
    ...notes.filter(Boolean).map((words) => element("small", {}, words)),
  );
  $("legend").hidden = !any("count");
}

function showCaptions(display) {
  const captions = display.sides.map((side) => {
    const { specimen, index, matches, count, clock } = side;
    const facts = side.absent
      ? [specimen.placed ? "not filmed or registered at this time" : "a lineage without positions"]
      : [
          specimen.kind === "fixed" ? "fixed" : specimen.times.length > 1 && specimen.time(index),
          (side.sampled ? `${figure(count)} of ` : "") + counted(specimen.counts[index], "nucleus", "nuclei"),
          matches && `${figure(clock[index])} ${display.reference.timeUnit} in ${display.reference.name}`,
          isBackdrop(side, display) && `as glass, with ${counted(display.matchCount, "match", "matches")}`,
          side === display.other && !display.aligned && "not aligned",
        ];
    const line = (parts) =>
      element("div", { className: "facts" }, ...parts.filter(Boolean).map((part) => element("span", {}, part)));
    const words = [element("b", {}, specimen.name), line(facts), line(side.count ? litCounts(side, display) : [])];
    return element("div", {}, element("div", { className: "plate" }, ...words));
  });
  $("captions").replaceChildren(...captions);
}

/** Says what is lit up in a side. */
function litCounts(side, display) {
  const { main, clones, group } = display;
  const count = (test) => counted(side.frame.cell.filter(test).length, "cell");
  const said = clones.map((top) => {
    const { end, first } = main.specimen.cells;
    const name = main.specimen.label(top);
    const line = side !== main ? `Matched to ${name}` : main.index < first[top] ? `Ancestor of ${name}` : name;
    const divided = side === main && main.frame.cell.some((cell) => cell > top && cell < end[top]);
    return `${line}${divided ? " clone" : ""}: ${count((cell) => inLineOf(top, side, cell, display))}`;
  });
  return [...said, ...(group ? [`${group}: ${count((cell) => inGroup(side, cell, display))}`] : [])];
}

/** There is no bar for two specimens in different units. */
function showScale(pixel, sides) {
  const units = new Set(sides.filter((side) => side.scale === 1).map((side) => side.specimen.lengthUnit));
  const { aligned, reference } = page.display;
  const length = roundStep(100 * pixel);
  const bar = element("i");
  bar.style.width = `${length / pixel}px`;
  $("scale").replaceChildren(
    element("span", {}, `${figure(length)} ${aligned ? reference.lengthUnit : [...units][0]}`),
    bar,
  );
  $("scale").hidden = (!aligned && units.size !== 1) || sides.every((side) => side.absent);
}

/** Names and anatomical axes, on a canvas of their own over the embryo. */
function showMarks({ panes, canvas, camera: { turn } }, pixelRatio) {
  const pen = penOf($("marks"), pixelRatio);
  const [width, height] = [canvas.clientWidth / panes.length, canvas.clientHeight];
  const taken = [];
  panes.forEach(({ sides, camera, anatomical }, pane) => {
    const labels = sides.flatMap((side) =>
      labelsOf(side, page.display).map(([at, text]) => {
        const { x, y, z } = new THREE.Vector3().fromArray(side.position, 3 * at).project(camera);
        return {
          text,
          depth: z,
          seen: Math.max(x * x, y * y) < 1,
          x: (pane + (1 + x) / 2) * width,
          y: ((1 - y) / 2) * height,
        };
      }),
    );
    const nearestFirst = labels.filter(({ seen }) => seen).sort((a, b) => a.depth - b.depth);
    for (const { text, x, y } of nearestFirst.slice(0, MOST_LABELS)) write(pen, text, x, y + 4, { align: 0.5, taken });
    if (anatomical) drawAxes(pen, turn, (pane + 1) * width - 48, height - 100);
  });
}

/** Places in the frame, with their words: the candidates of the chosen cell, and names if they are asked for. */
function labelsOf(side, display) {
  if (!side.count) return [];
  const named = (at) => side.specimen.names.has(side.frame.cell[at]) && side.tints[at][3] > FADED;
  const all = view.text("labels") && display.shape !== "none" ? range(0, side.count).filter(named) : [];
  return [...(side.partners ?? []), ...all.map((at) => [at, side.specimen.label(side.frame.cell[at])])];
}

function drawAxes(pen, turn, x, y) {
  Object.assign(pen, { fillStyle: "#ffffffe0", strokeStyle: "#5f6875", lineWidth: 1 });
  pen.beginPath();
  pen.arc(x, y, 38, 0, 2 * Math.PI);
  pen.fill();
  SIDES.forEach((ends, axis) => {
    const along = new THREE.Vector3().setComponent(axis, 1).applyQuaternion(turn.clone().invert());
    if (Math.abs(along.z) > 0.95) return; // it points at the eye
    pen.strokeStyle = "#5f6875";
    pen.lineWidth = 1;
    pen.stroke(new Path2D(`M${x - 20 * along.x} ${y + 20 * along.y}l${40 * along.x} ${-40 * along.y}`));
    const out = 28 / Math.max(Math.hypot(along.x, along.y), 0.75);
    ends.forEach((name, end) => {
      const reach = end ? out : -out;
      write(pen, name, x + reach * along.x, y - reach * along.y + 4, { align: 0.5, font: "bold 11px" });
    });
  });
}
