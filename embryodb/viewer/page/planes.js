// The image view: three linked planes through one point, and the frames before and after, in the specimen's own space.
"use strict";

const FIELD = { radii: 14, voxels: 1024 }; // the usual and the greatest width of a plane's picture
const INKS = { chosen: "#FFD400", other: "#56B4E9", cross: "#FFFFFF70", candidate: "#FF8A3D" };

class Planes {
  constructor(section) {
    this.panels = [...section.querySelectorAll("figure")].map((figure) => new Panel(figure));
  }

  /** Draws only the planes again, after any drawing that is under way. */
  refresh() {
    return (this.waiting ??= busy(async () => {
      await this.drawing;
      this.waiting = null;
      await this.show(page.display);
    }));
  }

  show(display) {
    const drawn = Promise.resolve(this.drawing).then(() => this.draw(display));
    this.drawing = drawn.catch(() => {});
    return drawn;
  }

  async draw(display) {
    if (!display.planes) return;
    const { specimen, frame } = display.main;
    this.grid = gridOf(specimen);
    const radius = frame.radius.toSorted()[frame.radius.length >> 1] ?? specimen.pose.size[0] / FIELD.radii;
    const widest = this.grid ? FIELD.voxels * this.grid.spacing[0] : 2 * specimen.pose.size[0];
    this.field = view.number("field", FIELD.radii * radius, radius, widest);
    this.steps = this.grid?.spacing ?? Array(3).fill(radius / 2);
    const usual = centreOfClone(display.main, display.cell, frame.position, true);
    const last = this.specimen === specimen.name ? this.point : specimen.pose.centre;
    this.specimen = specimen.name;
    this.point = view.numbers("at", usual || last);
    this.contrast = [view.number("black", 0, 0, 1), view.number("white", 1, 0.1, 3)];
    this.showControls(display);
    await Promise.all(this.panels.map((panel) => panel.show(display, this)));
  }

  showControls({ channel, main: { specimen } }) {
    const { grid, point, contrast } = this;
    $("contrast").hidden = !grid;
    if (!grid) return;
    fill("plane-channel", [...grid.channels.entries()], channel);
    [$("black").value, $("white").value] = contrast;
    Object.assign($("plane"), { max: grid.shape[2] - 1, value: planeAt(grid, 2, point[2]) });
    $("plane").parentElement.hidden = specimen.flat;
  }

  /** Move the point by some lengths along x, y and z. */
  shift(lengths) {
    const { grid } = this;
    const inside = (value, axis) =>
      grid ? clamp(value, grid.offset[axis], grid.offset[axis] + (grid.shape[axis] - 1) * grid.spacing[axis]) : value;
    this.point = this.point.map((value, axis) => inside(value + (lengths[axis] ?? 0), axis));
    view.setNumbers("at", this.point);
    return this.refresh();
  }

  step(axis, count) {
    return page.display.main.specimen.flat || this.shift({ [axis]: count * this.steps[axis] });
  }

  zoom(factor) {
    view.setNumbers("field", [(this.field /= factor)]);
    return this.refresh();
  }
}

class Panel {
  constructor(figure) {
    this.figure = figure;
    this.canvas = figure.querySelector("canvas");
    this.axis = "xyz".indexOf(figure.dataset.axis);
    this.lag = Number(figure.dataset.lag);
  }

  async show(display, { grid, point, field, contrast }) {
    const { specimen } = display.main;
    const { canvas, axis } = this;
    const index = (this.index = display.main.index + this.lag);
    if (this.figure.hidden) return;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    const filmed = index >= 0 && index < specimen.frames.length;
    const plane = grid && planeAt(grid, axis, point[axis]);
    const look = {
      grid,
      point,
      width,
      height,
      pixel: field / Math.min(width, height),
      depth: grid ? grid.offset[axis] + plane * grid.spacing[axis] : point[axis],
    };
    const box = grid && this.boxInSight(look);
    const [frame, voxels] = await Promise.all([
      filmed && specimen.load(`frame-${index}`),
      filmed && grid && readPlane(specimen, index, display.channel, axis, plane, box),
    ]);
    Object.assign(this, look, { box, frame, voxels });
    const pen = penOf(canvas, devicePixelRatio);
    if (voxels?.range) this.drawVoxels(pen, contrast);
    if (frame) this.drawNuclei(pen, display);
    if (frame) this.drawMarks(pen, display);
    const where = grid ? `plane ${plane}` : `${"xyz"[axis]} = ${figure(point[axis])}`;
    const when = this.lag ? `Frame ${specimen.frames[index]}` : ["YZ", "XZ", "XY"][axis];
    const reduced = grid && grid.shape[0] < specimen.image.finest.shape[0] && "reduced";
    this.figure.lastElementChild.textContent = filmed
      ? [when, !specimen.flat && where, reduced].filter(Boolean).join(" · ")
      : "No frame";
  }

  /** From x, y and z to CSS pixels. */
  project(position) {
    return axesOf(this.axis).map(
      (along, at) => (position[along] - this.point[along]) / this.pixel + [this.width, this.height][at] / 2,
    );
  }

  positionAt(x, y) {
    const position = this.point.with(this.axis, this.depth);
    axesOf(this.axis).forEach(
      (along, at) => (position[along] += [x - this.width / 2, y - this.height / 2][at] * this.pixel),
    );
    return position;
  }

  boxInSight({ grid, point, pixel, width, height }) {
    const [[left, right], [top, bottom]] = axesOf(this.axis).map((along, at) =>
      [-0.5, 0.5].map((side) => planeAt(grid, along, point[along] + side * [width, height][at] * pixel)),
    );
    return { left, top, width: right - left + 1, height: bottom - top + 1 };
  }

  /** The CSS pixels of the box's corner, and of one voxel, across and down. */
  get placing() {
    const { offset, spacing } = this.grid;
    const [across, down] = axesOf(this.axis);
    const starts = { [across]: this.box.left, [down]: this.box.top };
    const corner = this.project(offset.map((start, along) => start + (starts[along] - 0.5) * spacing[along]));
    return [...corner, spacing[across] / this.pixel, spacing[down] / this.pixel];
  }

  drawVoxels(pen, contrast) {
    const { pixels, range } = this.voxels;
    const { width, height } = this.box;
    const [black, white] = contrast.map((share) => range[0] + share * (range[1] - range[0]));
    const picture = new ImageData(width, height);
    picture.data.fill(255);
    pixels.forEach((value, at) => picture.data.fill((255 * (value - black)) / (white - black), 4 * at, 4 * at + 3));
    const source = element("canvas", { width, height });
    source.getContext("2d").putImageData(picture, 0, 0);
    const [x, y, across, down] = this.placing;
    pen.imageSmoothingEnabled = false;
    pen.drawImage(source, x, y, width * across, height * down);
  }

  /** The cuts through the spheres of nuclei that have no mask here, as their place, centre and radius. */
  circles() {
    const { position, radius, unmasked } = this.frame;
    return (this.voxels?.owner ? [...unmasked] : [...radius.keys()]).flatMap((at) => {
      const square = radius[at] ** 2 - (position[3 * at + this.axis] - this.depth) ** 2;
      return square > 0 ? [[at, ...this.project(position.subarray(3 * at)), Math.sqrt(square) / this.pixel]] : [];
    });
  }

  drawNuclei(pen, { main, cell }) {
    const paths = [new Path2D(), new Path2D()];
    const pathOf = (at) => paths[Number(main.specimen.related(this.frame.cell[at], cell))];
    for (const [at, x, y, radius] of this.circles()) {
      pathOf(at).moveTo(x + radius, y);
      pathOf(at).arc(x, y, radius, 0, 2 * Math.PI);
    }
    const [left, top, across, down] = this.grid ? this.placing : [];
    this.voxels?.owner?.forEach((own, at, owner) => {
      const [u, v] = [at % this.box.width, Math.floor(at / this.box.width)];
      const edge = (other, ...rectangle) =>
        other !== own && [own, other].forEach((one) => one && pathOf(one - 1).rect(...rectangle));
      if (u) edge(owner[at - 1], left + u * across, top + v * down, 0.01, down);
      if (v) edge(owner[at - this.box.width], left + u * across, top + v * down, across, 0.01);
    });
    paths.forEach((path, chosen) => {
      Object.assign(pen, { strokeStyle: chosen ? INKS.chosen : INKS.other, lineWidth: chosen ? 1.75 : 0.75 });
      pen.stroke(path);
    });
  }

  /** A cross at the point, a dot where the chosen line is if that is in another plane, and the candidates' numbers. */
  drawMarks(pen, { main, cell }) {
    const [x, y] = this.project(this.point);
    pen.fillStyle = INKS.cross;
    for (const side of [-14, 6]) {
      pen.fillRect(x + side, y - 0.5, 8, 1);
      pen.fillRect(x - 0.5, y + side, 1, 8);
    }
    pen.fillStyle = INKS.chosen;
    this.frame.cell.forEach((one, at) => {
      const [x, y] = main.specimen.related(one, cell) ? this.project(this.frame.position.subarray(3 * at)) : [];
      pen.fillRect(x - 1.5, y - 1.5, 3, 3);
    });
    const numbers = new Map();
    page.choices.forEach(({ nuclei = [] }, at) => {
      for (const nucleus of nuclei.filter(({ index }) => (this.lag < 0 ? index <= this.index : index === this.index)))
        numbers.set(nucleus.row, [nucleus.position, ...(numbers.get(nucleus.row)?.slice(1) ?? []), at + 1]);
    });
    const style = { font: "bold 12px", ink: INKS.candidate, halo: "black", taken: [] };
    for (const [position, ...own] of numbers.values()) {
      const [x, y] = this.project(position);
      [-4, 12, -16, 24].some((down) => write(pen, own.join(), x + 4, y + down, style));
      pen.fillRect(x - 1.5, y - 1.5, 3, 3);
    }
  }

  /** The place in the frame of the nucleus that is in the plane at a point, or -1. */
  pick(x, y) {
    if (!this.frame) return -1;
    const inside = ([, across, down, radius]) => Math.hypot(x - across, y - down) / radius;
    const [circle] = this.circles()
      .filter((one) => inside(one) < 1)
      .sort((a, b) => inside(a) - inside(b));
    if (circle || !this.voxels?.owner) return circle?.[0] ?? -1;
    const [left, top, across, down] = this.placing;
    const [u, v] = [Math.floor((x - left) / across), Math.floor((y - top) / down)];
    return u >= 0 && u < this.box.width ? (this.voxels.owner[v * this.box.width + u] ?? 0) - 1 : -1;
  }
}
