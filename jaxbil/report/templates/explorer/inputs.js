// The links between input and output features.
const ALONE = -1;
const FIRST_ROWS = 10;

// A table whose later rows unfold.
function longTable(key, headings, rows) {
  const first = table(headings, rows.slice(0, FIRST_ROWS));
  if (rows.length <= FIRST_ROWS) return [first];
  const rest = table(headings, rows.slice(FIRST_ROWS));
  return [first, fold(key, false, `${rows.length - FIRST_ROWS} more`, rest)];
}

function inputSection(feature) {
  if (!feature.drivers_inputs) return [];
  const heading = make("h4", {}, "Inputs, by what they contribute");
  const { noun, activeTokens } = wording(feature);
  const rise = feature.drivers_rise;
  const share = (term) => percent(rise > 0 ? term / rise : NaN);
  const listed = (features) => [...features.keys()].filter((place) => features[place] !== NOTHING);

  const inputs = listed(feature.drivers_inputs).map((place) => {
    const term = feature.drivers_input_terms[place];
    return [link("in", feature.drivers_inputs[place]), signed(term), share(term)];
  });
  const pairs = listed(feature.drivers_first).map((place) => {
    const [first, second, term] = ["first", "second", "pair_terms"].map((key) => feature[`drivers_${key}`][place]);
    const partner = second === ALONE ? [" alone"] : second === first ? [" squared"] : [make("br", {}), "× ", link("in", second)];
    return [[link("in", first), ...partner], percent(feature.drivers_presence[place]), signed(term), share(term)];
  });
  if (!inputs.length) return [heading, note("No input feature contributes to it on this text.")];

  const where = feature.drivers_is_held_out ? "They were chosen on half of the documents, and measured on the others." : "It is active in too few documents, or too rarely, to hold some out, so they were chosen and measured on the same tokens.";
  return [
    heading,
    note(
      `This uses the text, and averages over ${activeTokens}. A pair's term is activation × activation × interaction, and an input's term is half of each of its pairs plus its own. `,
      `On those tokens, the ${noun} lies ${amount(rise)} above its value with no input feature active. A share is a term divided by that rise, so it passes 100% where other terms cancel it. ${where}`,
    ),
    make("h5", {}, `These ${inputs.length} inputs cover ${share(sum(feature.drivers_input_terms))}`),
    ...longTable("inputs", ["Input feature", "Term", "Share"], inputs),
    make("h5", {}, `These ${pairs.length} pairs cover ${share(sum(feature.drivers_pair_terms))}`),
    note("A feature “alone” acts through the SAE's bias and any linear term."),
    ...longTable("pairs", ["Pair", "Both active", "Term", "Share"], pairs),
  ];
}

function grid({ inputs, matrix }) {
  const top = Math.max(...matrix.map(Math.abs)) || 1;
  const cell = (row, column) => {
    const value = matrix[row * inputs.length + column];
    return make("td", { title: `${inputs[row][0]} × ${inputs[column][0]}: ${signed(value)}`, style: tint(value / top) });
  };
  const line = ([id, cluster], row) => {
    const startsCluster = row > 0 && cluster !== inputs[row - 1][1];
    return make("tr", { className: startsCluster ? "cluster" : "" }, make("th", {}, link("in", id, true)), ...inputs.map((_, column) => cell(row, column)));
  };
  const head = make("tr", {}, make("th", {}), ...inputs.map(([id]) => make("th", {}, make("a", { href: `#in-${id}` }, id))));
  return [
    make("div", { className: "scroll" }, make("table", { className: "heat" }, make("thead", {}, head), make("tbody", {}, ...inputs.map(line)))),
    make("p", { className: "key" }, `${signed(-top)} lowers `, make("span", { className: "scale" }), ` raises ${signed(top)}. Lines divide clusters of similar rows.`),
  ];
}

// Only the leading features have this view.
function studySection(feature) {
  const circuit = data.circuits[feature.id];
  if (!circuit) return [];
  const parts = [];
  if (circuit.inputs.length) {
    const covered = circuit.covered === null ? "" : ` On the text, these ${circuit.inputs.length} inputs cover ${percent(circuit.covered)}.`;
    const about = `The input features with the largest interactions, however rarely they are active together.${covered}`;
    parts.push(make("h4", {}, "Inputs by the weights alone, as in Pearce et al."), note(about), ...grid(circuit));
  }
  if (circuit.related.length) {
    const rows = circuit.related.map(([id, cosine]) => [link("out", id), fixed(cosine)]);
    parts.push(make("h4", {}, "Outputs with the most similar and most opposite directions"), table(["Output", "Cosine"], rows));
  }
  return parts;
}

function drivesSection(feature) {
  const parts = [];
  if (feature.drives) {
    const rows = feature.drives.map(([id, share]) => [link("out", id), percent(share)]);
    const about = "The outputs that list it among their inputs or in a pair, with the share of each that it contributes on the text. Where only pairs list it, the share is its part of those pairs.";
    parts.push(make("h4", {}, "Outputs that it drives"));
    parts.push(...(rows.length ? [note(about), ...longTable("outputs", ["Output", "Share"], rows)] : [note("No output lists it among its inputs.")]));
  }
  const grids = Object.keys(data.circuits).filter((id) => data.circuits[id].inputs.some(([input]) => input === feature.id));
  if (grids.length) parts.push(make("h4", {}, "Outputs that list it by the weights alone"), ...grids.map((id) => make("p", {}, link("out", id))));
  return parts;
}
