// An output's spectrum, and its eigenvectors as things to read.
// A token or direction has a value everywhere, so its metric is that of all tokens.
const OWN_TOKENS = data.sides.out.names ? "the tokens of this text" : "the tokens where this feature is active";
const VIEWS = {
  weights: {
    title: "From the weights alone",
    about: data.hasFit
      ? "These eigenvectors use no text beyond the fit's, and read the input less its mean. Their ends are sought over all kinds of tokens."
      : "These eigenvectors use no data. Their ends are sought over all kinds of tokens.",
  },
  own: {
    title: "In its own metric (uses the text)",
    about: `These eigenvectors matter most on ${OWN_TOKENS}, and their ends are sought among those tokens.${data.ownIsCentred ? " They read the input less its mean there, and add to the tangent at that mean." : ""}`,
  },
};

function spectrum(title, padded) {
  const values = padded.filter(Number.isFinite);
  const ticks = [...values.keys()].filter((place) => place === 0 || place % 4 === 3 || values.length <= 4).map((place) => [place + 0.5, place + 1]);
  const titleOf = (value, place) => `λ${place + 1} = ${signed(value)}`;
  return [make("h5", {}, title), barChart({ values, ticks, xTitle: "Rank", yTitle: "Eigenvalue", titleOf })];
}

function spectrumSection(feature) {
  const heading = make("h4", {}, "Spectrum");
  const fromWeights = spectrum(VIEWS.weights.title, feature.weights_values);
  if (!feature.own_values) return [heading, ...fromWeights];
  const [chosen, scored] = feature.halves;
  const scores = scored
    ? [
        table(["Prediction of the real output", "r"], data.scores.map(([title, place]) => [title, fixed(feature.r[place])])),
        note(`The metric and the regression come from ${amount(chosen)} of its tokens. Pearson's r is on ${amount(scored)} from other documents.`),
      ]
    : [note("It is active in too few documents, or too rarely, to hold some out, so there is no r for its own metric.")];
  return [heading, columns(fromWeights, spectrum(VIEWS.own.title, feature.own_values)), ...scores];
}

function bothEnds(feature, view, direction) {
  const end = (title, side) => {
    const [tokens, passages, positions, inputs, cosines] = ["tokens", "passages", "positions", "inputs", "cosines"].map((key) => feature[`${view}_${key}`][direction][side]);
    const passage = (number, place) => {
      const tokens = feature.passage(number).slice(data.before - 8, data.before + 3);
      return context(signed(positions[place]), tokens, (at) => (at === 8 ? "" : null));
    };
    const nearest = inputs.flatMap((id, place) => (id === NOTHING ? [] : [[link("in", id), fixed(cosines[place])]]));
    return [
      make("h5", {}, title),
      chips(tokens),
      ...passages.flatMap((number, place) => (number === NOTHING ? [] : [passage(number, place)])),
      ...(nearest.length ? [table(["Nearest inputs", "Cosine"], nearest)] : []),
    ];
  };
  return columns(end("High end", 0), end("Low end", 1));
}

function directions(feature, view) {
  if (view === "own" && !feature.halves[0]) return [note("It is never active on this text, so it has no metric of its own.")];
  const values = feature[`${view}_values`].slice(0, data.eigenvectors).filter((value) => Number.isFinite(value) && value !== 0);
  const block = (title, open, ...parts) => make("details", { className: "direction", open }, make("summary", {}, title), ...parts);
  const blocks = values.map((value, place) => {
    const title = `Eigenvector ${place + 1}, λ = ${signed(value)}: far from zero, it ${value > 0 ? "raises" : "lowers"} the feature`;
    return block(title, place < 2, bothEnds(feature, view, place));
  });
  const [positive, negative] = feature[`${view}_product`];
  if (positive !== NOTHING) {
    const about = "These two add up to (a · x)(b · x). That raises the feature where a and b have the same sign, and lowers it where they differ.";
    const factor = (name, place) => [make("h5", {}, `Direction ${name}`), bothEnds(feature, view, data.eigenvectors + place)];
    const title = `Eigenvectors ${positive + 1} and ${negative + 1} as a product of two directions`;
    blocks.push(block(title, true, note(about), ...factor("a", 0), ...factor("b", 1)));
  }
  return [note(VIEWS[view].about), ...blocks];
}

// `choose` is told of each view that the reader picks.
function eigenvectorSection(feature, first, choose) {
  const panel = make("div", { id: "directions" }, ...directions(feature, first));
  const option = ([view, { title }]) => {
    const onchange = () => {
      choose(view);
      panel.replaceChildren(...directions(feature, view));
    };
    return make("label", {}, make("input", { type: "radio", name: "view", value: view, checked: view === first, onchange }), ` ${title}`);
  };
  return [
    make("h4", {}, "Eigenvectors"),
    note("An eigenvector v adds λ (v · x)² for the MLP's input x. Each end lists the tokens that lie farthest out on average, and then the passages that lie farthest out, each with its v · x."),
    make("fieldset", { ariaLabel: "View" }, ...Object.entries(VIEWS).map(option)),
    panel,
  ];
}
