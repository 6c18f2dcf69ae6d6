// The picture and the tree as PNG files, and the movie as a video.
"use strict";

const PNG_SCALE = 3;
const MOVIE = { scale: 2, milliseconds: 100, bits: 24e6 };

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
  element("a", { href, download: `${page.display.main.specimen.name}${name}` }).click();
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

/** Each frame is encoded by itself with its own time, so none is lost however slowly it is drawn. */
async function saveMovie() {
  if (page.recording) return (page.recording = false);
  if (!window.VideoEncoder) throw new Error("A movie needs a browser with WebCodecs, and a local or https address.");
  const picture = canvasLike(page.stage.canvas, MOVIE.scale);
  const { width, height } = picture;
  const frames = [];
  const keep = (chunk) => chunk.copyTo(frames[frames.push(new Uint8Array(chunk.byteLength)) - 1]);
  const encoder = new VideoEncoder({ output: keep, error: ({ message }) => tell(message) });
  encoder.configure({
    codec: "vp09.00.51.08",
    width,
    height,
    bitrate: MOVIE.bits,
    framerate: 1000 / MOVIE.milliseconds,
  });
  const { index, specimen } = page.display.timed;
  page.recording = true;
  $("movie").textContent = "Stop";
  try {
    for (let at = 0; page.recording && at < specimen.frames.length; at++) {
      await goTo(at);
      paintFigure(picture, MOVIE.scale);
      const frame = new VideoFrame(picture, { timestamp: 1000 * MOVIE.milliseconds * at, alpha: "discard" });
      encoder.encode(frame, { keyFrame: true });
      frame.close();
      await encoder.flush();
    }
    encoder.close();
    download(webm(frames, width, height), ".webm");
  } finally {
    page.recording = false;
    $("movie").textContent = "Movie";
  }
  await goTo(index);
}

// The ids of Matroska's elements, from RFC 9559.
const MATROSKA = {
  ...{ EBML: 0x1a45dfa3, DocType: 0x4282, DocTypeVersion: 0x4287, DocTypeReadVersion: 0x4285, Segment: 0x18538067 },
  ...{ Info: 0x1549a966, TimestampScale: 0x2ad7b1, Duration: 0x4489, MuxingApp: 0x4d80, WritingApp: 0x5741 },
  ...{ Tracks: 0x1654ae6b, TrackEntry: 0xae, TrackNumber: 0xd7, TrackUID: 0x73c5, TrackType: 0x83, CodecID: 0x86 },
  ...{ DefaultDuration: 0x23e383, Video: 0xe0, PixelWidth: 0xb0, PixelHeight: 0xba },
  ...{ Cluster: 0x1f43b675, Timestamp: 0xe7, SimpleBlock: 0xa3 },
};

/** A WebM file of key frames in VP9, which unlike VP8 states its colour range. Times are in milliseconds. */
function webm(frames, PixelWidth, PixelHeight) {
  const bytes = (number, length = Math.floor(Math.log2(number || 1) / 8) + 1) =>
    Uint8Array.from({ length }, (_, at) => number / 256 ** (length - 1 - at));
  const encode = (value) => {
    if (typeof value === "number") return new Blob([bytes(value)]);
    if (Array.isArray(value)) return new Blob(value.map(encode));
    if (value.constructor !== Object) return new Blob([value]);
    const parts = Object.entries(value).map(([name, content]) => [bytes(MATROSKA[name]), encode(content)]);
    return new Blob(parts.flatMap(([id, body]) => [id, bytes(1), bytes(body.size, 7), body]));
  };
  const Duration = new DataView(new ArrayBuffer(8));
  Duration.setFloat64(0, frames.length * MOVIE.milliseconds);
  const track = { TrackNumber: 1, TrackUID: 1, TrackType: 1, CodecID: "V_VP9", Video: { PixelWidth, PixelHeight } };
  const keyFrame = Uint8Array.of(0x81, 0, 0, 0x80); // of track 1, at its cluster's time
  return encode({
    EBML: { DocType: "webm", DocTypeVersion: 2, DocTypeReadVersion: 2 },
    Segment: [
      { Info: { TimestampScale: 1e6, Duration, MuxingApp: "embryodb", WritingApp: "embryodb" } },
      { Tracks: { TrackEntry: { ...track, DefaultDuration: 1e6 * MOVIE.milliseconds } } },
      frames.map((frame, at) => ({ Cluster: { Timestamp: at * MOVIE.milliseconds, SimpleBlock: [keyFrame, frame] } })),
    ],
  });
}
