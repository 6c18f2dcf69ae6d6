// Segmenting an image that is dropped on a served page.
"use strict";

let droppedFile = null;

/** The form stays, so that another channel or voxel size can be tried. */
async function segmentDropped(file, options = {}) {
  if (!file) return;
  droppedFile = file;
  tell(`Segmenting ${file.name}…`);
  const { specimen, channels, channel, flat, voxel } = await post("segment", { name: file.name, ...options }, file);
  fill("drop-channel", [...channels.entries()], channel);
  $("drop-options").hidden = false;
  $("voxel-z").parentElement.hidden = flat;
  $("voxel-z").required = $("voxel-xy").required = !flat;
  [$("voxel-z").value, $("voxel-xy").value] = voxel ? [voxel[0], voxel[2]] : ["", ""];
  if (!specimen) {
    $("voxel-xy").focus();
    return tell(`${file.name} does not state its voxel size. Give it, and press Segment.`);
  }
  await loadAtlas();
  const { image } = await Specimen.open(
    page.atlas,
    page.atlas.specimens.findIndex(({ name }) => name === specimen),
  );
  const cleared = Object.fromEntries([...view.settings.keys()].map((key) => [key, null]));
  await change({ ...cleared, specimen, shape: "nuclei", surface: flat ? "glass" : null, z: image.shape[2] >> 1 });
}

function watchDrops({ served }) {
  $("drop").hidden = !served;
  if (!served) return;
  $("file").onchange = ({ target }) => busy(() => segmentDropped(target.files[0]));
  $("drop-options").onsubmit = (event) => {
    event.preventDefault();
    const [z, xy] = [$("voxel-z").value, $("voxel-xy").value];
    const options = { channel: $("drop-channel").value, voxel: xy && [z || xy, xy, xy].join() };
    busy(() => segmentDropped(droppedFile, options));
  };
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    const [file] = event.dataTransfer.files;
    if (file) event.preventDefault();
    busy(() => segmentDropped(file));
  };
}
