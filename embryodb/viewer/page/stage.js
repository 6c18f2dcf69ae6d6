// The 3D picture: one or two panes under one orthographic camera. It is drawn only when something changes.
"use strict";

const MARGINS = { top: 64, bottom: 76, side: 18 }; // kept free for captions and the legend, in CSS pixels

class Stage {
  constructor(canvas) {
    this.canvas = canvas;
    if (!canvas.getContext("webgl2", { antialias: true }))
      throw new Error("This browser cannot draw in 3D. Turn on its WebGL 2, or use another.");
    this.renderer = new THREE.WebGLRenderer({ canvas, antialias: true });
    this.renderer.setClearColor(0xffffff);
    this.renderer.setScissorTest(true);
    this.renderer.info.autoReset = false;
    this.panes = [];
  }

  show(display) {
    for (const object of this.panes.flatMap((pane) => pane.scene.children)) {
      object.geometry.dispose();
      if (object.isInstancedMesh) object.dispose();
    }
    this.panes = (display.layout === "side" ? display.sides.map((side) => [side]) : [display.sides]).map((sides) => {
      const cells = sides.flatMap((side) => objectsOf(side, display)); // even unseen, they can be picked
      const objects = display.shape === "none" ? [] : cells;
      if (sides.length > 1) objects.push(matchLines(display));
      if (sides.includes(display.main)) {
        display.slices?.planes.forEach((index, axis) => index >= 0 && objects.push(slice(display.slices, axis, index)));
      }
      const scene = new THREE.Scene();
      for (const object of objects) scene.add(Object.assign(object, { frustumCulled: false }));
      const { pose, anatomical } = display.aligned ? display.reference : sides[0].specimen;
      return { sides, scene, pose, anatomical, camera: new THREE.OrthographicCamera() };
    });
    this.draw();
  }

  /** The turn, the zoom, and the shift across and up in the units of the tables. */
  get camera() {
    const [x, y, z, w, zoom, across, up] = view.numbers("camera", [...this.panes[0].pose.turn, 1, 0, 0]);
    return { turn: new THREE.Quaternion(x, y, z, w).normalize(), zoom: clamp(zoom, 0.1, 200), across, up };
  }

  move(changes) {
    const { turn, zoom, across, up } = { ...this.camera, ...changes };
    view.setNumbers("camera", [...turn.toArray(), zoom, across, up]);
    this.pending ??= requestAnimationFrame(() => {
      this.pending = null;
      this.draw();
    });
  }

  /** Put a point in the middle: at a zoom at least, or else only if it is out of sight. */
  reveal(position, zoom) {
    const [{ camera, pose }] = this.panes;
    const { x, y } = new THREE.Vector3(...position).project(camera);
    if (!zoom && Math.max(Math.abs(x), Math.abs(y)) < 0.95) return;
    const offset = new THREE.Vector3(...position).sub(new THREE.Vector3(...pose.centre));
    const { x: across, y: up } = offset.applyQuaternion(this.camera.turn.invert());
    this.move({ across, up, zoom: Math.max(this.camera.zoom, zoom || 0) });
  }

  draw(pixelRatio = devicePixelRatio) {
    const { renderer, canvas, panes } = this;
    const [width, height] = [canvas.clientWidth / panes.length, canvas.clientHeight];
    const size = [canvas.clientWidth, height, pixelRatio];
    if (String(size) !== String(this.size)) renderer.setDrawingBufferSize(...(this.size = size));
    const { turn, zoom, across, up } = this.camera;
    const [wide, high] = [width - 2 * MARGINS.side, height - MARGINS.top - MARGINS.bottom];
    /** The length that a CSS pixel shows. */
    this.pixel = Math.max(...panes.map(({ pose }) => Math.max(pose.size[0] / wide, pose.size[1] / high))) / zoom;
    renderer.info.reset();
    panes.forEach(({ scene, camera, pose }, at) => {
      const [right, top] = [(width * this.pixel) / 2, (height * this.pixel) / 2];
      const reach = 10 * Math.hypot(...pose.size);
      Object.assign(camera, { left: -right, right, top, bottom: -top, near: 0, far: 2 * reach });
      camera.quaternion.copy(turn);
      camera.position
        .set(across, up, reach)
        .applyQuaternion(turn)
        .add(new THREE.Vector3(...pose.centre));
      camera.updateProjectionMatrix();
      renderer.setViewport(at * width, 0, width, height);
      renderer.setScissor(at * width, 0, width, height);
      renderer.render(scene, camera);
    });
    canvas.dataset.drawCalls = renderer.info.render.calls;
    showScale(
      this.pixel,
      panes.flatMap((pane) => pane.sides),
    );
    showMarks(this, pixelRatio);
  }

  /**
   * The side, and the place in its frame, at a point of the canvas. Solid cells go before those of glass, through
   * which one sees them. A slice hides what is behind it, and shows the nuclei that it cuts.
   */
  pick(x, y, exactly) {
    const width = this.canvas.clientWidth / this.panes.length;
    const pane = this.panes[Math.floor(x / width)];
    if (!pane) return null;
    const caster = new THREE.Raycaster();
    caster.setFromCamera(
      new THREE.Vector2((2 * (x % width)) / width - 1, 1 - (2 * y) / this.canvas.clientHeight),
      pane.camera,
    );
    const slices = pane.scene.children.filter(({ material }) => material === MATERIALS.slice);
    const [{ distance: wall = Infinity, point } = {}] = caster.intersectObjects(slices);
    const sides = pane.sides.filter((side) => side.count);
    const cut = point ? sides.flatMap((side) => nucleiAround(side, point)).sort((a, b) => a.depth - b.depth) : [];
    const unseen = page.display.shape === "none" && slices.length;
    const hits = unseen
      ? []
      : sides.flatMap((side) => hitsOn(side, caster, exactly)).filter((hit) => hit.distance < wall);
    const opacity = ({ side, at }) => side.tints[at][3];
    hits.sort((a, b) => opacity(b) - opacity(a) || a.distance - b.distance);
    return (hits.length && opacity(hits[0]) === 1 ? hits[0] : cut[0]) ?? hits[0] ?? null;
  }
}

/** The nuclei that a point is in, with its `depth` from 0 at the centre to 1 at the surface. */
function nucleiAround(side, point) {
  const centre = new THREE.Vector3();
  const depthIn = (radius, at) => point.distanceTo(centre.fromArray(side.position, 3 * at)) / radius;
  return Array.from(side.frame.radius, (radius, at) => ({ side, at, depth: depthIn(radius, at) })).filter(
    ({ depth }) => depth < 1,
  );
}

/** Testing a mesh's triangles takes time, so unless it must be exact a cell counts as its sphere. */
function hitsOn(side, caster, exactly) {
  const hits = (exactly && side.meshObject ? caster.intersectObject(side.meshObject) : [])
    .map(({ face, distance }) => ({ side, distance, at: side.mesh.owner[face.a] }))
    .filter(({ at }) => at >= 0);
  if (hits.length) return hits;
  const centre = new THREE.Vector3();
  side.radius.forEach((radius, at) => {
    const inside = radius ** 2 - caster.ray.distanceSqToPoint(centre.fromArray(side.position, 3 * at));
    if (inside > 0)
      hits.push({ side, at, distance: centre.sub(caster.ray.origin).dot(caster.ray.direction) - Math.sqrt(inside) });
  });
  return hits;
}
