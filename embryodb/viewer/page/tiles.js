// The voxels of a part of one plane: at full resolution from a server, and else from the volume of a static site.
"use strict";

const TILE = 256; // voxels along a side; as in slices.py

/** The axes that run across and down in a plane that has one value along an axis. */
const axesOf = (axis) => [0, 1, 2].filter((other) => other !== axis);

const planeAt = ({ shape, spacing, offset }, axis, position) =>
  clamp(Math.round((position - offset[axis]) / spacing[axis]), 0, shape[axis] - 1);

const gridOf = ({ image, served }) => (served ? image?.finest : image);

/**
 * The `pixels` of a box of `left`, `top`, `width` and `height`, and the `range` from black to white. With masks,
 * `owner` is each voxel's nucleus, as its place in the frame from 1.
 */
async function readPlane(specimen, index, channel, axis, plane, box) {
  const pixels = new Float32Array(box.width * box.height);
  if (!specimen.served) {
    const [volume, { shape }] = [await specimen.load(`image-${index}-${channel}`), specimen.image];
    const strides = [1, shape[0], shape[0] * shape[1]];
    const [across, down] = axesOf(axis).map((along) => strides[along]);
    const first = plane * strides[axis] + box.left * across + box.top * down;
    const value = (_, at) => volume[first + (at % box.width) * across + Math.floor(at / box.width) * down];
    return { pixels: pixels.map(value), range: [0, 255] };
  }
  const starts = (from, size) => range(Math.floor(from / TILE), Math.ceil((from + size) / TILE));
  const corners = starts(box.top, box.height).flatMap((v) => starts(box.left, box.width).map((u) => [u, v]));
  const tiles = await Promise.all(
    corners.map((corner) => specimen.load(["tile", index, channel, axis, plane, ...corner].join("-"))),
  );
  const whole = { pixels, owner: tiles[0]?.owner && new Int32Array(pixels.length), range: tiles[0]?.range };
  tiles.forEach((tile, at) => {
    const [left, top] = corners[at].map((start) => start * TILE);
    const [from, to] = [Math.max(left, box.left), Math.min(left + TILE, box.left + box.width)];
    for (const v of range(Math.max(top, box.top), Math.min(top + TILE, box.top + box.height))) {
      const start = (v - top) * tile.width - left;
      for (const part of ["pixels", "owner"])
        whole[part]?.set(tile[part].subarray(start + from, start + to), (v - box.top) * box.width + from - box.left);
    }
  });
  return whole;
}
