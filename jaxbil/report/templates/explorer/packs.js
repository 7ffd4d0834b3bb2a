// The arrays that report/html.py writes. Those that the page does not hold are loaded when first needed.
const data = JSON.parse(document.getElementById("explorer-data").textContent);
const NOTHING = -1;
const TYPES = { int8: Int8Array, int16: Int16Array, int32: Int32Array, float32: Float32Array };
const opened = new Map();

function pack(name) {
  if (!opened.has(name)) opened.set(name, openPack(name));
  return opened.get(name);
}

// Each array has its flat `values` and its `shape`.
async function openPack(name) {
  if (!window.packs?.[name]) await loadScript(`explorer/${name}.js`);
  const { layout, content } = window.packs[name];
  const text = atob(content);
  const bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) bytes[place] = text.charCodeAt(place);
  const inflated = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(inflated).arrayBuffer();
  const arrays = {};
  for (const [key, { type, shape, offset }] of Object.entries(layout)) {
    arrays[key] = { values: new TYPES[type](buffer, offset, size(shape)), shape };
  }
  return arrays;
}

function loadScript(src) {
  const missing = new Error(`The file ${src} is missing. Keep the explorer folder beside this page, or write both again with jaxbil report.`);
  return new Promise((onload, reject) => {
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror: () => reject(missing) }));
  });
}

const size = (shape) => shape.reduce((product, length) => product * length, 1);

// One row of an array, as nested lists.
function rowOf({ values, shape }, row) {
  const inner = shape.slice(1);
  if (!inner.length) return values[row];
  const part = { values: values.subarray(row * size(inner)), shape: inner };
  return Array.from({ length: inner[0] }, (_, place) => rowOf(part, place));
}

// All that is known of one feature. Its `passage` turns the number of a passage into tokens.
async function loadFeature(side, id) {
  const [chunk, shared] = await Promise.all([pack(`${side}-${Math.floor(id / data.chunk)}`), pack("passages")]);
  const row = id % data.chunk;
  const { drives, drive_starts: starts, ...arrays } = chunk;
  const feature = { side, id, passage: (number) => rowOf(shared.windows, number) };
  for (const [key, array] of Object.entries(arrays)) feature[key] = rowOf(array, row);
  if (drives) {
    const [first, end] = starts.values.subarray(row, row + 2);
    feature.drives = Array.from({ length: end - first }, (_, place) => rowOf(drives, first + place));
  }
  return feature;
}
