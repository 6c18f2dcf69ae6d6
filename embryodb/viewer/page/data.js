// Loads what `packing.py` wrote.
"use strict";

const KEPT_FILES = 160;
const ARRAYS = { uint8: Uint8Array, int8: Int8Array, int32: Int32Array, float32: Float32Array };
const STOPPED = "The server does not answer. If `embryodb view` was stopped, start it again and open its new address.";
const loaded = new Map();

/** Each data file calls this. */
function received(packed) {
  document.currentScript.packed = packed;
}

/** A file of `data/`, perhaps as it was at a commit. Those that were used last are kept. */
function load(name, commit) {
  const path = `${name}.js${commit ? `?commit=${commit}` : ""}`;
  const file = loaded.get(path) ?? runScript(`data/${path}`).then(unpack);
  loaded.delete(path);
  loaded.set(path, file);
  file.catch(() => loaded.delete(path));
  if (loaded.size > KEPT_FILES) loaded.delete(loaded.keys().next().value);
  return file;
}

function runScript(src) {
  const script = element("script", { src });
  return new Promise((resolve, reject) => {
    script.onload = () => resolve(script.packed);
    script.onerror = () => whyNot(src).then(reject, reject);
    document.head.append(script);
  }).finally(() => script.remove());
}

/** A script's error has no cause, so a server is asked for that. */
async function whyNot(src) {
  if (page.atlas?.served) await fetchText(src);
  return new Error(`${src} cannot be loaded.`);
}

async function fetchText(address, options) {
  const reply = await fetch(address, options).catch(() => Promise.reject(new Error(STOPPED)));
  if (!reply.ok) throw new Error(await reply.text());
  return reply.text();
}

async function post(action, options, body) {
  return unpack(await fetchText(`${action}?${new URLSearchParams(options)}`, { method: "POST", body }));
}

async function unpack(packed) {
  const text = atob(packed);
  const zipped = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
  const stream = new Blob([zipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const end = 4 + new DataView(bytes.buffer).getUint32(0, true);
  return JSON.parse(new TextDecoder().decode(bytes.subarray(4, end)), (_, value) =>
    value?.$array ? unpackArray(value, bytes.subarray(end + value.at)) : value,
  );
}

function unpackArray({ $array, length, step, lag = 1 }, planes) {
  const array = new ARRAYS[$array](length);
  const bytes = new Uint8Array(array.buffer);
  const width = array.BYTES_PER_ELEMENT;
  for (let plane = 0; plane < width; plane++) {
    for (let at = 0; at < length; at++) bytes[at * width + plane] = planes[plane * length + at];
  }
  if ($array !== "int32") return array;
  for (let at = 0; at < length; at++) {
    array[at] = ((array[at] >>> 1) ^ -(array[at] & 1)) + (at < lag ? 0 : array[at - lag]);
  }
  return step ? new Float32Array(array).map((steps) => steps * step) : array;
}
