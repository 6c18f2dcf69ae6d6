// The lineage tree, with time running to the right along the same axis as the charts below it.
"use strict";

const AXIS = { left: 44, right: 10 }; // CSS pixels beside the time axis
const NAME_ROOM = 22; // the height that a cell's clone, or two leaves, need for its name to be written

/** From a time to CSS pixels, in an element of some width. */
function timeScale({ times }, width) {
  return (time) => AXIS.left + ((time - times[0]) / (times.at(-1) - times[0] || 1)) * (width - AXIS.left - AXIS.right);
}

class Tree {
  constructor(canvas) {
    this.canvas = canvas;
  }

  /** The tree is drawn anew only if more than the time or the 3D picture has changed. */
  show(moment) {
    this.moment = moment;
    const { specimen, index } = moment.main;
    const { clientWidth, clientHeight } = this.canvas;
    this.leaves = (specimen.cells.place.at(-1) ?? 0) + 1;
    this.xs = specimen.times.map(timeScale(specimen, clientWidth));
    $("now").style.left = `${this.xs[index]}px`;
    const { colouring, genes, depth, cell } = moment;
    const looks = JSON.stringify([
      specimen.number,
      colouring,
      genes,
      depth,
      cell,
      clientWidth,
      clientHeight,
      ["other", "sql", "tree"].map((key) => view.text(key)),
    ]);
    if (looks !== this.looks && clientWidth) this.draw();
    this.looks = looks;
  }

  /** The first and last place across the tree that are in sight. */
  get span() {
    const [low, high] = view.numbers("tree", [-1, this.leaves]);
    return high > low ? [low, high] : [-1, this.leaves];
  }

  /** Zoom about a height, and shift by some CSS pixels. */
  zoom(factor, y, shift) {
    const [low, high] = this.span;
    const height = this.canvas.clientHeight;
    const size = Math.min(Math.max((high - low) / factor, 4), this.leaves + 1);
    const start = clamp(low + ((high - low) * (y + shift) - size * y) / height, -1, this.leaves - size);
    view.setNumbers("tree", [start, start + size]);
    update();
  }

  /** Calls back with each cell in sight, and the left end, right end and height of its line. */
  eachLine(visit) {
    const { parent, first, last, place } = this.moment.main.specimen.cells;
    const [low, high] = this.span;
    this.step = this.canvas.clientHeight / (high - low);
    const y = (cell) => (place[cell] - low) * this.step;
    for (let cell = 0; cell < parent.length; cell++) {
      const mother = parent[cell] < 0 ? cell : parent[cell];
      if (Math.max(place[cell], place[mother]) < low || Math.min(place[cell], place[mother]) > high) continue;
      const left = mother === cell ? this.xs[first[cell]] - 2 : this.xs[last[mother]];
      visit(cell, left, this.xs[last[cell]], y(cell), y(mother));
    }
  }

  draw() {
    const { canvas, moment } = this;
    const { specimen, paint } = moment.main;
    const sharp = Math.max(2, devicePixelRatio);
    Object.assign(canvas, { width: canvas.clientWidth * sharp, height: canvas.clientHeight * sharp });
    const pen = canvas.getContext("2d");
    pen.scale(sharp, sharp);
    const ink = (cell, row) =>
      css(paint(cell, row).map((value, _, tint) => (tint[3] < 1 || tint === moment.missing ? 0.82 * value : value)));
    const stride = Math.ceil(specimen.size / 50_000 / ((this.leaves + 1) / (this.span[1] - this.span[0])));
    this.eachLine((cell, left, right, y, motherY) => {
      const chosen = moment.cell >= 0 && specimen.related(cell, moment.cell);
      if (cell % stride && !chosen && Math.abs(y - motherY) < 1) return; // far more lines than pixels
      const width = clamp(this.step * 0.75, 0.6, 2.5) * (chosen && cell <= moment.cell ? 1.8 : 1);
      const [start, end] = specimen.cells.start.subarray(cell, cell + 2);
      const pieces = clamp(Math.floor((right - left) / 3), 1, end - start);
      pen.globalAlpha = moment.cell < 0 || chosen ? 1 : 0.35;
      let [from, colour] = [left, ink(cell, start)];
      pen.fillStyle = colour;
      pen.fillRect(left - 0.5, y, 1, motherY - y);
      for (let piece = 1; piece <= pieces; piece++) {
        const next = piece < pieces && ink(cell, start + Math.round((piece * (end - start - 1)) / (pieces - 1)));
        if (next === colour) continue;
        const to = left + ((right - left) * piece) / pieces;
        pen.fillStyle = colour;
        pen.fillRect(from, y - width / 2, to - from, width);
        [from, colour] = [to, next];
      }
    });
    this.writeNames(pen);
  }

  /** The chosen cell's name first, and then those that have most room. Each is on the side away from its mother. */
  writeNames(pen) {
    const {
      main: { specimen },
      cell: chosen,
    } = this.moment;
    const { place, end } = specimen.cells;
    const [wanted, taken] = [[], []];
    this.eachLine((cell, left, right, y, motherY) => {
      const room = Math.max(2, 2 * (place[end[cell] - 1] - place[cell])) * this.step;
      if (cell === chosen || (specimen.names.has(cell) && room >= NAME_ROOM))
        wanted.push({ cell, left, right, room, y: y > motherY ? y + 11 : y - 3 });
    });
    wanted.sort((a, b) => (b.cell === chosen) - (a.cell === chosen) || b.room - a.room);
    Object.assign(pen, { globalAlpha: 1, strokeStyle: "white", lineWidth: 2.5, lineJoin: "round" });
    for (const { cell, left, right, y } of wanted) {
      pen.font = `${cell === chosen ? "bold 12px" : "10px"} ${getComputedStyle(this.canvas).fontFamily}`;
      const label = specimen.label(cell);
      const { width } = pen.measureText(label);
      const x = clamp(right - width - 3, 0, this.canvas.clientWidth - width);
      const fits = cell === chosen || width < right - left + 20;
      if (!fits || taken.some((box) => Math.abs(box.y - y) < 12 && box.x < x + width && x < box.x + box.width))
        continue;
      taken.push({ x, y, width });
      pen.fillStyle = cell === chosen ? "#1f2530" : "#4a5260";
      pen.strokeText(label, x, y);
      pen.fillText(label, x, y);
    }
  }

  /** The cell whose line is nearest, within a few pixels, or -1. */
  pick(x, y) {
    let [best, least] = [-1, 8];
    this.eachLine((cell, left, right, height) => {
      const distance = Math.hypot(x - clamp(x, left, right), y - height);
      if (distance < least) [best, least] = [cell, distance];
    });
    return best;
  }

  indexAt(x) {
    return nearest(this.xs, x);
  }
}
