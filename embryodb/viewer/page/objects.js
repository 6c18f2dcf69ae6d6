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

function objectsOf(side, moment) {
  if (side.absent) return [];
  const tints = (side.tints = tintsOf(side, moment));
  const meshed = new Set(side.mesh?.owner || []);
  return [...spheres(side, moment, tints, meshed), ...(meshed.size ? meshes(side, moment, tints) : [])];
}

/** In an overlay, the side that was registered is solid and small, within the glass of its target. */
const isBackdrop = (side, { layout, main, other }) => layout === "overlay" && side === (main.matches ? other : main);

/** Whether a cell of a side is the chosen one, or above or below it. */
function inChosenLine(side, cell, { main, reference, cell: chosen }) {
  if (side === main) return main.specimen.related(cell, chosen);
  return Boolean(reference?.related(side.common(cell), main.common(chosen)));
}

function tintsOf(side, moment) {
  const { cell, row } = side.frame;
  const presence = moment.colouring === "presence" ? null : side.specimen.cells.presence;
  return Array.from({ length: side.count }, (_, at) => {
    const tint = side.paint(cell[at], row[at]);
    const chosen = moment.cell >= 0 && inChosenLine(side, cell[at], moment);
    if (moment.cell >= 0 && !chosen)
      return moment.surface === "solid" ? mix(tint, [1, 1, 1, 1], 0.75) : tint.with(3, FADED);
    if (isBackdrop(side, moment) || presence?.[cell[at]] < USUALLY_PRESENT) return tint.with(3, GLASS);
    return tint.with(3, Math.min(chosen ? 1 : tint[3], moment.surface === "glass" ? 0.99 : 1));
  });
}

/** Also sets `side.radius`, by which cells are picked. */
function spheres(side, moment, tints, meshed) {
  const { count, position, frame } = side;
  const size = view.number("size", 1, 0.2, 2);
  const small = moment.layout === "overlay" && !isBackdrop(side, moment) ? 0.55 : 1;
  const axes = moment.shape === "ellipsoids" && frame.axes;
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

function meshes(side, moment, tints) {
  const { vertices, faces, owner, scenery } = side.mesh;
  const own = scenery.map((hex) => rgba(hex ?? moment.atlas.palettes.neutral, moment.glass));
  const colours = new Float32Array(4 * owner.length);
  owner.forEach((at, vertex) => colours.set(at < 0 ? own[~at] : tints[at], 4 * vertex));
  const geometry = geometryOf({ position: [vertices, 3], tint: [colours, 4] });
  geometry.setIndex(new THREE.BufferAttribute(new Uint32Array(faces.buffer), 1)).computeVertexNormals();
  side.meshObject = new THREE.Mesh(geometry, MATERIALS.solid);
  return materialsFor([...tints, ...own]).map((material) => new THREE.Mesh(geometry, material));
}

/** A line from each nucleus of one side to that of the other that is the same cell. */
function matchLines(moment) {
  const { main, other } = moment;
  const placeOf = new Map(
    Array.from(other.frame.cell.subarray(0, other.count), (cell, at) => [other.common(cell), at]),
  );
  placeOf.delete(-1);
  const ends = [];
  main.frame.cell.subarray(0, main.count).forEach((cell, at) => {
    const partner = placeOf.get(main.common(cell));
    if (partner === undefined || (moment.cell >= 0 && !inChosenLine(main, cell, moment))) return;
    ends.push(...main.position.subarray(3 * at, 3 * at + 3), ...other.position.subarray(3 * partner, 3 * partner + 3));
  });
  moment.matchCount = ends.length / 6;
  return new THREE.LineSegments(geometryOf({ position: [new Float32Array(ends), 3] }), MATERIALS.match);
}

/** The plane of voxels that has one index along an axis. */
function slice({ shape, spacing, offset, pixels, gain }, axis, index) {
  const [across, down] = [0, 1, 2].filter((other) => other !== axis);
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
