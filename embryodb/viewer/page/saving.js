// The picture and the tree as PNG files, and the movie as a video.
"use strict";

const PNG_SCALE = 3;
const MOVIE = { scale: 2, milliseconds: 100, bits: 12e6, types: ["video/webm", "video/mp4"] };

/** The captions, legend and scale bar are painted from the page's own elements, so the two cannot differ. */
function paintFigure(picture, scale) {
  const { stage } = page;
  stage.draw(scale);
  const pen = picture.getContext("2d");
  pen.reset();
  for (const layer of [stage.canvas, $("marks")]) pen.drawImage(layer, 0, 0, picture.width, picture.height);
  const corner = stage.canvas.getBoundingClientRect();
  pen.scale(scale, scale);
  pen.translate(-corner.x, -corner.y);
  pen.textBaseline = "middle";
  for (const part of $("figure").querySelectorAll(".plate, i, b, span, small")) {
    const [style, box] = [getComputedStyle(part), part.getBoundingClientRect()];
    if (!box.width) continue;
    pen.fillStyle = style.backgroundColor;
    pen.beginPath();
    pen.roundRect(box.x, box.y, box.width + 0.3, box.height, parseFloat(style.borderRadius));
    pen.fill();
    pen.fillStyle = style.color;
    pen.font = `${style.fontWeight} ${style.fontSize} ${style.fontFamily}`;
    if (!part.childElementCount) pen.fillText(part.textContent, box.x, box.y + box.height / 2, box.width);
  }
}

const canvasLike = ({ clientWidth, clientHeight }, scale) =>
  element("canvas", { width: scale * clientWidth, height: scale * clientHeight });

function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: `${page.moment.main.specimen.name}${name}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function savePicture() {
  const picture = canvasLike(page.stage.canvas, PNG_SCALE);
  paintFigure(picture, PNG_SCALE);
  page.stage.draw();
  picture.toBlob((blob) => download(blob, ".png"));
}

function saveTree() {
  page.tree.draw(PNG_SCALE);
  page.tree.canvas.toBlob((blob) => download(blob, " tree.png"));
}

/** The recorder runs only while a finished frame is in sight, so each lasts as long however slowly it is drawn. */
async function saveMovie() {
  if (page.recording) return (page.recording = false);
  const picture = canvasLike(page.stage.canvas, MOVIE.scale);
  const shown = canvasLike(page.stage.canvas, MOVIE.scale).getContext("2d");
  const mimeType = MOVIE.types.find((type) => MediaRecorder.isTypeSupported(type));
  const recorder = new MediaRecorder(shown.canvas.captureStream(), { mimeType, videoBitsPerSecond: MOVIE.bits });
  const recorded = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
  const { index, specimen } = page.moment.timed;
  page.recording = true;
  $("movie").textContent = "Stop";
  try {
    for (let at = 0; page.recording && at < specimen.frames.length; at++) {
      await goTo(at);
      paintFigure(picture, MOVIE.scale);
      if (at) recorder.resume();
      else recorder.start();
      shown.drawImage(picture, 0, 0);
      await sleep(MOVIE.milliseconds);
      recorder.pause();
    }
    recorder.stop();
    download(await recorded, `.${mimeType.split("/")[1]}`);
  } finally {
    page.recording = false;
    $("movie").textContent = "Movie";
  }
  await goTo(index);
}
