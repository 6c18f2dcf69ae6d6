// What is written on the 3D picture, and the picture as a PNG.
"use strict";

const PNG_SCALE = 3;

function swatch(colour) {
  const made = element("i");
  made.style.background = css(colour);
  return made;
}

function showLegend({ legend: { title, note, entries, ramp, low, high }, shape }) {
  const row = (...children) => element("div", { className: "inline" }, ...children);
  const text = (words) => element("span", {}, words);
  const steps = ramp?.filter((_, at) => at % 2).map(swatch);
  const amounts = ramp
    ? [row(text(figure(low)), element("div", { className: "ramp" }, ...steps), text(figure(high)))]
    : [];
  const notes = [note, shape === "ellipsoids" && "Ellipsoids reach one SD between embryos; a dot has none"];
  $("legend").replaceChildren(
    element("b", {}, title),
    element(
      "div",
      { className: "entries" },
      ...amounts,
      ...entries.map(([colour, name]) => row(swatch(colour), text(name))),
    ),
    ...notes.filter(Boolean).map((words) => element("small", {}, words)),
  );
}

function showCaptions(moment) {
  const captions = moment.sides.map((side) => {
    const { specimen, index, matches, count, clock } = side;
    const facts = side.absent
      ? ["not filmed or registered at this time"]
      : [
          specimen.kind === "fixed" ? "fixed" : specimen.times.length > 1 && specimen.time(index),
          (side.sampled ? `${figure(count)} of ` : "") + counted(specimen.counts[index], "nucleus", "nuclei"),
          matches && `${figure(clock[index])} ${moment.reference.timeUnit} in ${moment.reference.name}`,
          isBackdrop(side, moment) && `as glass, with ${counted(moment.matchCount, "match", "matches")}`,
          side === moment.other && !moment.aligned && "not aligned",
        ];
    return element("div", {}, element("b", {}, specimen.name), element("span", {}, facts.filter(Boolean).join(" · ")));
  });
  $("captions").replaceChildren(...captions);
}

/** There is no bar for two specimens in different units. */
function showScale(pixel, sides) {
  const units = new Set(sides.filter((side) => side.scale === 1).map((side) => side.specimen.lengthUnit));
  const { aligned, reference } = page.moment;
  const length = roundStep(100 * pixel);
  const bar = element("i");
  bar.style.width = `${length / pixel}px`;
  $("scale").replaceChildren(
    element("span", {}, `${figure(length)} ${aligned ? reference.lengthUnit : [...units][0]}`),
    bar,
  );
  $("scale").hidden = !aligned && units.size !== 1;
}

/** The captions, legend and scale bar are painted from the page's own elements, so the two cannot differ. */
function savePicture(stage, name) {
  stage.draw(PNG_SCALE);
  const picture = element("canvas", { width: stage.canvas.width, height: stage.canvas.height });
  const pen = picture.getContext("2d");
  pen.drawImage(stage.canvas, 0, 0);
  stage.draw();
  const corner = stage.canvas.getBoundingClientRect();
  pen.scale(PNG_SCALE, PNG_SCALE);
  pen.translate(-corner.x, -corner.y);
  pen.textBaseline = "middle";
  for (const part of $("figure").querySelectorAll("i, b, span, small")) {
    const [style, box] = [getComputedStyle(part), part.getBoundingClientRect()];
    if (!box.width) continue;
    pen.fillStyle = style.backgroundColor;
    pen.beginPath();
    pen.roundRect(box.x, box.y, box.width + 0.3, box.height, parseFloat(style.borderRadius));
    pen.fill();
    pen.fillStyle = style.color;
    pen.font = `${style.fontWeight} ${style.fontSize} ${style.fontFamily}`;
    pen.fillText(part.textContent, box.x, box.y + box.height / 2, box.width);
  }
  picture.toBlob((blob) => {
    const href = URL.createObjectURL(blob);
    element("a", { href, download: `${name}.png` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });
}
