// The three.js objects of a side. However many cells there are, they are one geometry of each kind.
"use strict";

const FADED = 0.22; // the opacity of cells outside the chosen cell's line
const USUALLY_PRESENT = 0.8; // a canonical cell that fewer embryos have is drawn as glass

function geometryOf(attributes) {
  const geometry = new THREE.BufferGeometry();
  for (const [name, [values, width]] of Object.entries(attributes)) {
    geometry.setAttribute(name, new THREE.BufferAttribute(values, width));
  }
  return geometry;
}

function objectsOf(side, display) {
  if (side.absent) return [];
  const tints = (side.tints = tintsOf(side, display));
  const meshed = new Set(side.mesh?.owner || []);
  const trails = side.trail.length > 1 ? [trailLines(side, display)] : [];
  return [...spheres(side, display, tints, meshed), ...(meshed.size ? meshes(side, display, tints) : []), ...trails];
}

/** In an overlay, the side that was registered is solid and small, within the glass of its target. */
const isBackdrop = (side, { layout, main, other }) => layout === "overlay" && side === (main.matches ? other : main);

/** Whether a cell of a side is a chosen one, or above or below it, or is matched to one that is. */
function inLineOf(top, side, cell, display) {
  const { main, reference } = display;
  if (side === main) return main.specimen.related(cell, top);
  const weak = main.matches && main.common(top) < 0;
  const tops = ((display.matched ??= {})[top] ??= weak ? main.candidates(top).map(([one]) => one) : [main.best(top)]);
  return tops.some((one) => reference?.related(side.best(cell), one));
}

const inGroup = ({ annotation }, cell, { group }) => annotation?.values[annotation.value[cell]] === group;

/** Whether a cell is in a chosen clone or group; null if nothing is chosen. */
function isLit(side, cell, display) {
  if (!display.clones.length && !display.group) return null;
  return inGroup(side, cell, display) || display.clones.some((top) => inLineOf(top, side, cell, display));
}

/** Also notes for the legend which colours are `used`, and whether any cell is `faded` or `rare`. */
function tintsOf(side, display) {
  const { cell, row } = side.frame;
  const presence = display.colouring === "presence" ? null : side.specimen.cells.presence;
  side.used = new Set();
  return Array.from({ length: side.count }, (_, at) => {
    const [tint, lit] = [side.paint(cell[at], row[at]), isLit(side, cell[at], display)];
    side.used.add(tint);
    side.faded ||= lit === false;
    if (lit === false) return display.surface === "solid" ? mix(tint, [1, 1, 1, 1], 0.75) : tint.with(3, FADED);
    if (isBackdrop(side, display)) return tint.with(3, lit ? 0.99 : GLASS);
    const rare = !lit && presence?.[cell[at]] < USUALLY_PRESENT;
    side.rare ||= rare;
    return tint.with(3, Math.min(lit ? 1 : rare ? GLASS : tint[3], display.surface === "glass" ? 0.99 : 1));
  });
}

/** Also sets `side.radius`, by which cells are picked. */
function spheres(side, display, tints, meshed) {
  const { count, position, frame } = side;
  const size = view.number("size", 1, 0.2, 2);
  const small = display.layout === "overlay" && !isBackdrop(side, display) ? 0.55 : 1;
  const axes = display.shape === "ellipsoids" && frame.axes;
  const matrices = new Float32Array(16 * count);
  const colours = new Float32Array(4 * count);
  side.radius = new Float32Array(count);
  for (let at = 0; at < count; at++) {
    const own = axes && axes.subarray(9 * at, 9 * at + 9).map((length) => length * side.scale);
    const spread = own && Math.hypot(...own) / Math.sqrt(3);
    const r = (side.radius[at] = spread || frame.radius[at] * (axes ? 0.25 : size * small) * side.scale);
    const m = spread ? own : [r, 0, 0, 0, r, 0, 0, 0, r];
    if (meshed.has(at)) continue;
    matrices.set(
      [m[0], m[1], m[2], 0, m[3], m[4], m[5], 0, m[6], m[7], m[8], 0, ...position.subarray(3 * at, 3 * at + 3), 1],
      16 * at,
    );
    colours.set(tints[at], 4 * at);
  }
  const around = clamp(2 * Math.round(220 / Math.sqrt(count)), 8, 36);
  const geometry = new THREE.SphereGeometry(1, around, Math.ceil(around * 0.6));
  geometry.setAttribute("tint", new THREE.InstancedBufferAttribute(colours, 4));
  const instanceMatrix = new THREE.InstancedBufferAttribute(matrices, 16);
  const shown = tints.filter((_, at) => !meshed.has(at));
  return materialsFor(shown).map((material) =>
    Object.assign(new THREE.InstancedMesh(geometry, material, 0), { count, instanceMatrix }),
  );
}

function materialsFor(tints) {
  return [
    tints.some((tint) => tint[3] === 1) && MATERIALS.solid,
    tints.some((tint) => tint[3] < 1) && MATERIALS.glass,
  ].filter(Boolean);
}

function meshes(side, display, tints) {
  const { vertices, faces, owner, scenery } = side.mesh;
  const own = scenery.map((hex) => rgba(hex ?? display.atlas.palettes.neutral, display.glass));
  const colours = new Float32Array(4 * owner.length);
  owner.forEach((at, vertex) => colours.set(at < 0 ? own[~at] : tints[at], 4 * vertex));
  const geometry = geometryOf({ position: [vertices, 3], tint: [colours, 4] });
  geometry.setIndex(new THREE.BufferAttribute(new Uint32Array(faces.buffer), 1)).computeVertexNormals();
  side.meshObject = new THREE.Mesh(geometry, MATERIALS.solid);
  return materialsFor([...tints, ...own]).map((material) => new THREE.Mesh(geometry, material));
}

/** The path of each nucleus that is not faded, back through its mother's. */
function trailLines(side, display) {
  const [ends, tints] = [[], []];
  const { parent } = side.specimen.cells;
  side.trail.slice(1).forEach(({ cell: cells, row, position }, step) => {
    const before = side.trail[step];
    const placeOf = new Map(Array.from(before.cell, (cell, at) => [cell, at]));
    cells.forEach((cell, at) => {
      const from = placeOf.get(cell) ?? placeOf.get(parent[cell]);
      if (from === undefined || isLit(side, cell, display) === false) return;
      const tint = side.paint(cell, row[at]).map((value) => 0.8 * value);
      ends.push(...before.position.subarray(3 * from, 3 * from + 3), ...position.subarray(3 * at, 3 * at + 3));
      tints.push(...tint, ...tint);
    });
  });
  const geometry = geometryOf({ position: [new Float32Array(ends), 3], tint: [new Float32Array(tints), 4] });
  return new THREE.LineSegments(geometry, MATERIALS.trail);
}

/** From a cell of the reference to its nucleus in a side's frame, or else to that of its ancestor or a descendant. */
function partnerFinder(side, reference) {
  const own = new Map(Array.from(side.frame.cell.subarray(0, side.count), (cell, at) => [side.common(cell), at]));
  own.delete(-1);
  const below = new Map([...own].flatMap(([cell, at]) => reference.ancestors(cell).map((above) => [above, at])));
  return (cell) =>
    own.get(cell) ?? below.get(cell) ?? own.get(reference.ancestors(cell).findLast((above) => own.has(above)));
}

/** A line from each surely matched nucleus to its partner, and from the chosen one to each of its candidates. */
function matchLines(display) {
  const { main, other, reference } = display;
  const [moved, target] = main.matches ? [main, other] : [other, main];
  const [partnerOf, ends] = [partnerFinder(target, reference), []];
  [display.matchCount, target.partners] = [0, []];
  moved.frame.cell.subarray(0, moved.count).forEach((cell, at) => {
    const [sure, lit] = [moved.common(cell) >= 0, isLit(moved, cell, display)];
    display.matchCount += sure && (!target.matches || partnerOf(moved.common(cell)) !== undefined);
    const chosen = moved === main && cell === display.cell;
    const usual = (lit ?? sure) && moved.best(cell) >= 0 ? [[moved.best(cell)]] : [];
    for (const [candidate, probability] of chosen ? moved.candidates(cell) : usual) {
      const partner = partnerOf(candidate);
      if (partner === undefined) continue;
      if (chosen) target.partners.push([partner, `${reference.label(candidate)} ${probability.toFixed(2)}`]);
      ends.push(
        ...moved.position.subarray(3 * at, 3 * at + 3),
        ...target.position.subarray(3 * partner, 3 * partner + 3),
      );
    }
  });
  return new THREE.LineSegments(geometryOf({ position: [new Float32Array(ends), 3] }), MATERIALS.match);
}

/** The plane of voxels that has one index along an axis. */
function slice({ shape, spacing, offset, pixels, gain }, axis, index) {
  const [across, down] = axesOf(axis);
  const strides = [1, shape[0], shape[0] * shape[1]];
  const plane = new Uint8Array(shape[across] * shape[down]).map(
    (_, at) =>
      pixels[
        index * strides[axis] + (at % shape[across]) * strides[across] + Math.floor(at / shape[across]) * strides[down]
      ],
  );
  const texture = new THREE.DataTexture(plane, shape[across], shape[down], THREE.RedFormat);
  Object.assign(texture, { minFilter: THREE.LinearFilter, magFilter: THREE.LinearFilter, needsUpdate: true });
  const corners = [
    [0, 0],
    [1, 0],
    [1, 1],
    [0, 0],
    [1, 1],
    [0, 1],
  ];
  const voxels = corners.map(([u, v]) => ({
    [axis]: index,
    [across]: u * shape[across] - 0.5,
    [down]: v * shape[down] - 0.5,
  }));
  const points = voxels.flatMap((voxel) => offset.map((start, along) => start + voxel[along] * spacing[along]));
  const geometry = geometryOf({ position: [new Float32Array(points), 3], uv: [new Float32Array(corners.flat()), 2] });
  geometry.addEventListener("dispose", () => texture.dispose());
  const mesh = new THREE.Mesh(geometry, MATERIALS.slice);
  mesh.onBeforeRender = () => {
    MATERIALS.slice.uniformsNeedUpdate = true;
    MATERIALS.slice.uniforms.pixels.value = texture;
    MATERIALS.slice.uniforms.gain.value = gain;
  };
  return mesh;
}
