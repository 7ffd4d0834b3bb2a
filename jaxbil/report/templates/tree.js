// A class's tree, with a row for each layer along one path. The children of node n are n * children + 1, and so on.
const menus = Object.fromEntries(["model", "example", "class"].map((name) => [name, document.getElementById(`tree-${name}`)]));
const levels = document.getElementById("levels");
const FIRST_LEAF = Array.from({ length: data.layers }).reduce((first) => first * data.children + 1, 0);
const FULL = 127; // of an image's entries
const COLUMNS_LISTED = 5;
const SHADES = [[5, 48, 97], [67, 147, 195], [247, 247, 247], [214, 96, 77], [103, 0, 31]];
let arrays; // of the chosen model
let model; // its facts
let wanted; // the index of the test example that the reader has chosen, if any
let chosen = []; // the path down to the reader's last click

const example = () => menus.example.selectedIndex - 1;
const isLinear = (node) => data.has_linear && (node - 1) % data.children === 0;
const weightOf = (node) => at(arrays.weights, menus.class.selectedIndex, node)[0];
const onExample = (name, node) => at(arrays[name], example(), menus.class.selectedIndex, node)[0];
const nodeName = (node) => (isLinear(node) ? "Linear part" : `Eigenvector ${((node - 1) % data.children) + !data.has_linear}`);
const signedFixed = (value) => (Math.abs(value) < 0.005 ? "0.00" : (value > 0 ? "+" : "") + fixed(value));
const largestColumns = (values) => [...values.keys()].sort((a, b) => Math.abs(values[b]) - Math.abs(values[a])).slice(0, COLUMNS_LISTED);

// The entries of an array under its leading indices.
function at({ values, shape }, ...indices) {
  const length = size(shape.slice(indices.length));
  const row = indices.reduce((place, index, axis) => place * shape[axis] + index, 0);
  return values.subarray(row * length, (row + 1) * length);
}

function signedShade(value) {
  const place = (value / FULL + 1) * 2;
  const low = Math.min(3, Math.floor(place));
  return SHADES[low].map((level, channel) => level + (SHADES[low + 1][channel] - level) * (place - low));
}

function image(values, label, isSigned) {
  const [height, width, channels = 1] = data.image_shape;
  const pixels = new ImageData(width, height);
  for (let place = 0; place < width * height; place++) {
    const entries = Array.from(values.subarray(place * channels, (place + 1) * channels));
    let shade;
    if (channels > 1) shade = entries.map((value) => (isSigned ? value + FULL : 2 * value));
    else shade = isSigned ? signedShade(entries[0]) : Array(3).fill(255 - 2 * entries[0]);
    pixels.data.set([...shade.slice(0, 3), 255], 4 * place);
  }
  const canvas = make("canvas", { width, height, role: "img", ariaLabel: label });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

// A leaf reads the input itself: it is a picture, or for a table a weight on each column.
function leafView(node) {
  const values = at(arrays.pictures, menus.class.selectedIndex, node - FIRST_LEAF);
  if (!data.features) return [image(values, nodeName(node), true)];
  const cells = largestColumns(values).flatMap((column) => [make("b", {}, signedFixed(values[column] / FULL)), make("span", {}, data.features[column])]);
  return [make("span", { className: "columns" }, ...cells)];
}

function innerView(node) {
  if (data.features) return [];
  const end = (label, side) => make("span", {}, image(at(arrays.ends, menus.class.selectedIndex, node - 1, side), label, false), label);
  return [make("span", { className: "pair" }, ...["lowest", "highest"].map(end))];
}

function card(node, above, isOpen, largestTerm) {
  const lines = [make("span", {}, `${isLinear(node) ? "weight" : "eigenvalue"} ${signed(weightOf(node))}`)];
  if (example() >= 0) {
    const term = onExample("terms", node);
    lines.push(make("span", {}, `value ${signed(onExample("activations", node))}`));
    lines.push(make("span", { className: "term", style: tint((0.6 * term) / (largestTerm || 1)) }, `adds ${signed(term)}`));
  }
  const title = make("b", {}, nodeName(node));
  if (node >= FIRST_LEAF) return make("div", { className: "node" }, title, ...leafView(node), ...lines);
  const onclick = () => {
    chosen = [...above, node];
    draw();
    levels.querySelectorAll(".level")[above.length].querySelector("[aria-pressed=true]").focus();
  };
  const button = make("button", { type: "button", className: "node", onclick }, title, ...innerView(node), ...lines);
  button.setAttribute("aria-pressed", isOpen);
  return button;
}

function balance(parent, children) {
  const shown = sum(children.map((node) => onExample("terms", node)));
  const offset = parent ? 0 : at(arrays.offsets, menus.class.selectedIndex)[0];
  const total = `Its ${parent ? "value" : "logit"} is ${signed(onExample("activations", parent) + offset)}`;
  const constant = offset ? `, and a constant adds ${signed(offset)}` : "";
  return note(`${total}. These add ${signed(shown)}, the eigenvectors not shown add ${signed(onExample("rests", parent))}${constant}.`);
}

function exampleView() {
  if (wanted === undefined) return [];
  // In some stored runs, each model explains mistakes of its own.
  if (example() < 0) return [make("p", { className: "notice" }, `This run did not explain test ${data.noun} ${wanted} for this model.`)];
  const { index, label, predicted } = model.examples[example()];
  const verdict = label === predicted ? "which is right" : `but its label is ${data.classes[label]}`;
  const text = make("p", {}, `The net gives test ${data.noun} ${index} the class ${data.classes[predicted]}, ${verdict}.`);
  const input = at(arrays.examples, example());
  if (!data.features) return [image(input, "The test image", false), text];
  const unusual = largestColumns(input).map((column) => `${data.features[column]} ${signedFixed(input[column])}`);
  text.append(` Its columns farthest from their means, in standard deviations: ${unusual.join(", ")}.`);
  return [text];
}

// Below the reader's last click, the path follows the largest term, or without an example the largest eigenvalue.
function draw() {
  const rows = [note(model.score), make("div", { className: "example" }, ...exampleView())];
  const strength = (node) => Math.abs(example() >= 0 ? onExample("terms", node) : weightOf(node) * !isLinear(node));
  const path = [];
  let parent = 0;
  for (let depth = 0; depth < data.layers; depth++) {
    const children = Array.from({ length: data.children }, (_, place) => parent * data.children + 1 + place).filter(weightOf);
    const strongest = children.reduce((best, node) => (strength(node) > strength(best) ? node : best), children[0]);
    const subject = parent ? `${isLinear(parent) ? "the " : ""}${nodeName(parent).toLowerCase()} above` : `class ${data.classes[menus.class.selectedIndex]}`;
    const row = make("div", { className: "level" }, make("h3", {}, `Layer ${data.layers - depth}: what makes up ${subject}`));
    rows.push(row);
    if (example() >= 0) row.append(balance(parent, children));
    if (!children.length) {
      row.append(note("It has none: no input moves it."));
      break;
    }
    parent = children.includes(chosen[depth]) ? chosen[depth] : strongest; // another model may lack that node
    row.append(make("div", { className: "nodes" }, ...children.map((node) => card(node, [...path], node === parent, strength(strongest)))));
    path.push(parent);
  }
  levels.replaceChildren(...rows);
}

function startAgain() {
  chosen = [];
  draw();
}

function openExample() {
  wanted = model.examples[example()]?.index;
  if (example() >= 0) menus.class.selectedIndex = model.examples[example()].predicted;
  startAgain();
}

// The example, the class and the clicked path stay, so that two models can be compared.
async function openModel() {
  const place = menus.model.selectedIndex;
  let loaded;
  try {
    loaded = await pack(`tree-${place}`);
  } catch (error) {
    return levels.replaceChildren(make("p", { className: "notice" }, error.message));
  }
  if (place !== menus.model.selectedIndex) return; // the reader has moved on meanwhile
  arrays = loaded;
  model = data.models[place];
  const names = model.examples.map(({ index, label, predicted }) => `${data.noun} ${index}: ${data.classes[label]}${label === predicted ? "" : `, mistaken for ${data.classes[predicted]}`}`);
  menus.example.replaceChildren(...["no prediction", ...names].map((name) => new Option(name)));
  menus.example.selectedIndex = 1 + model.examples.findIndex(({ index }) => index === wanted);
  draw();
}

document.getElementById("tree").classList.toggle("of-columns", Boolean(data.features));
menus.model.append(...data.models.map(({ name }) => new Option(name)));
menus.class.append(...data.classes.map((name) => new Option(name)));
menus.model.onchange = openModel;
menus.example.onchange = openExample;
menus.class.onchange = startAgain;
openModel();
