// The lineage tree, with time running to the right along the same axis as the charts below it.
"use strict";

const AXIS = { left: 44, right: 10, bottom: 20 }; // CSS pixels beside the time axis
const ALWAYS_NAMED = 16; // the first generations, up to so many cells, are named however small their clones
const [LETTER, OVERHANG] = [5.5, 20]; // a letter's width, and by how much a name may be longer than its cell's line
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
  show(display) {
    this.display = display;
    const { specimen, index } = display.main;
    const { clientWidth, clientHeight } = this.canvas;
    this.leaves = (specimen.cells.place.at(-1) ?? 0) + 1;
    this.xs = specimen.times.map(timeScale(specimen, clientWidth));
    $("now").style.left = `${this.xs[index]}px`;
    const { colouring, slots, depth, clones } = display;
    const settings = ["other", "sql", "tree", "key", "group", "test"].map((key) => view.text(key));
    const size = [clientWidth, clientHeight];
    const looks = JSON.stringify([specimen.name, specimen.commit, colouring, slots, depth, clones, size, settings]);
    if (looks !== this.looks && clientWidth) this.draw();
    this.looks = looks;
  }

  get height() {
    return this.canvas.clientHeight - AXIS.bottom;
  }

  /** Put a cell in the middle: among so many leaves at most, or else only if it is out of sight. */
  reveal(cell, leaves) {
    const [[low, high], place] = [this.span, this.display.main.specimen.cells.place[cell]];
    if (!leaves && place > low && place < high) return;
    const size = Math.min(high - low, leaves || Infinity);
    const start = clamp(place - size / 2, -1, this.leaves - size);
    view.setNumbers("tree", [start, start + size]);
    this.show(this.display);
  }

  /** The first and last place across the tree that are in sight. */
  get span() {
    const [low, high] = view.numbers("tree", [-1, this.leaves]);
    return high > low ? [low, high] : [-1, this.leaves];
  }

  /** Zoom about a height, and shift by some CSS pixels. */
  zoom(factor, y, shift) {
    const [low, high] = this.span;
    const { height } = this;
    const size = Math.min(Math.max((high - low) / factor, 4), this.leaves + 1);
    const start = clamp(low + ((high - low) * (y + shift) - size * y) / height, -1, this.leaves - size);
    view.setNumbers("tree", [start, start + size]);
    this.show(this.display);
  }

  /** Calls back with each cell in sight, and the left end, right end and height of its line. */
  eachLine(visit) {
    const { parent, first, last, place } = this.display.main.specimen.cells;
    const [low, high] = this.span;
    this.step = this.height / (high - low);
    const y = (cell) => (place[cell] - low) * this.step;
    for (let cell = 0; cell < parent.length; cell++) {
      const mother = parent[cell] < 0 ? cell : parent[cell];
      if (Math.max(place[cell], place[mother]) < low || Math.min(place[cell], place[mother]) > high) continue;
      const left = mother === cell ? this.xs[first[cell]] - 2 : this.xs[last[mother]];
      visit(cell, left, this.xs[last[cell]], y(cell), y(mother));
    }
  }

  draw(pixelRatio = Math.max(2, devicePixelRatio)) {
    const { canvas, display } = this;
    const { specimen, paint } = display.main;
    const pen = penOf(canvas, pixelRatio);
    pen.fillStyle = "white";
    pen.fillRect(0, 0, canvas.clientWidth, canvas.clientHeight);
    const ink = (cell, row) =>
      css(paint(cell, row).map((value, _, tint) => (tint[3] < 1 || tint === display.missing ? 0.82 * value : value)));
    const stride = Math.ceil(specimen.size / 50_000 / ((this.leaves + 1) / (this.span[1] - this.span[0])));
    this.eachLine((cell, left, right, y, motherY) => {
      const chosen = isLit(display.main, cell, display);
      if (cell % stride && !chosen && Math.abs(y - motherY) < 1) return; // far more lines than pixels
      const width = clamp(this.step * 0.75, 0.6, 2.5) + (chosen ? 1 : 0);
      const [start, end] = specimen.cells.start.subarray(cell, cell + 2);
      const pieces = clamp(Math.floor((right - left) / 3), 1, end - start);
      pen.globalAlpha = chosen === false ? 0.3 : 1;
      let [from, colour] = [left, ink(cell, start)];
      pen.fillStyle = colour;
      pen.fillRect(left - 0.5, y, chosen ? 1.5 : 1, motherY - y);
      for (let piece = 1; piece <= pieces; piece++) {
        const next = piece < pieces && ink(cell, start + Math.round((piece * (end - start - 1)) / (pieces - 1)));
        if (next === colour) continue;
        const to = left + ((right - left) * piece) / pieces;
        pen.fillStyle = colour;
        pen.fillRect(from, y - width / 2, to - from, width);
        [from, colour] = [to, next];
      }
    });
    pen.globalAlpha = 1;
    this.writeNames(pen);
    this.drawAxis(pen);
  }

  /**
   * Chosen cells' names first, and then by generation. Each is on the side away from its mother, if there is room,
   * but a leaf's is above its line, as below it would be read as the next leaf's.
   */
  writeNames(pen) {
    const { clones, main } = this.display;
    const { specimen } = main;
    const { end, generation } = specimen.cells;
    const [wanted, taken] = [[], []];
    const crowded = generation.toSorted()[ALWAYS_NAMED] ?? Infinity;
    this.eachLine((cell, left, right, y, motherY) => {
      const room = Math.max(2, (end[cell] - cell + 1) / 2) * this.step;
      const heights = end[cell] === cell + 1 ? [y - 3] : y > motherY ? [y + 11, y - 3] : [y - 3, y + 11];
      const fits = room >= NAME_ROOM && right - left > LETTER * specimen.label(cell).length - OVERHANG;
      if (clones.includes(cell) || (specimen.names.has(cell) && (fits || generation[cell] < crowded)))
        wanted.push({ cell, right, heights, chosen: clones.includes(cell) });
    });
    wanted.sort((a, b) => b.chosen - a.chosen || generation[a.cell] - generation[b.cell]);
    for (const { cell, right, heights, chosen } of wanted) {
      const style = { align: 1, taken, ...(chosen ? { font: "bold 12px" } : { ink: "#4a5260" }) };
      heights.some((y) => y > 8 && y < this.height && write(pen, specimen.label(cell), right - 3, y, style));
    }
  }

  drawAxis(pen) {
    const { specimen } = this.display.main;
    const [x, { height }] = [timeScale(specimen, this.canvas.clientWidth), this];
    const style = { font: "11px", ink: "#5f6875" };
    pen.fillStyle = "white";
    pen.fillRect(0, height, this.canvas.clientWidth, AXIS.bottom);
    write(pen, specimen.timeUnit, 0, height + 16, style);
    pen.fillRect(AXIS.left, height + 1, this.xs.at(-1) - AXIS.left, 0.75);
    for (const time of ticks(specimen.times[0], specimen.times.at(-1), 4)) {
      write(pen, figure(time), x(time), height + 16, { ...style, align: 0.5 });
      pen.fillRect(x(time) - 0.5, height + 1, 1, 4);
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
