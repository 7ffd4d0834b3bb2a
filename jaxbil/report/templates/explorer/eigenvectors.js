// An output's spectrum, and its eigenvectors as things to read.
// A token or direction has a value everywhere, so its metric is that of all tokens.
const OWN_TOKENS = data.sides.out.names ? "the tokens of this text" : "the tokens where this feature is active";
const VIEWS = {
  weights: data.hasFit
    ? {
        title: "From the fit's weights (fitted on text)",
        name: "from the fit's weights",
        about: "These eigenvectors use no text beyond the fit's, and read the input less its mean. Their ends are sought over all kinds of tokens.",
      }
    : {
        title: "From the weights alone (the papers' measure)",
        name: "from the weights alone",
        about: "These eigenvectors use no data, as in Pearce et al. and the reproduction study. Their ends are sought over all kinds of tokens.",
      },
  own: {
    title: "In its own metric (uses the text)",
    name: "in its own metric",
    about: `These eigenvectors use the text: they matter most on ${OWN_TOKENS}, and their ends are sought among those tokens.${data.ownIsCentred ? " They read the input less its mean there, and add to the tangent at that mean." : ""}`,
  },
};

const bestView = (feature) => data.views[feature.best_view];
const bestFirst = (feature) => [bestView(feature), ...data.views.filter((view) => view !== bestView(feature))];
const ofView = (scores, view) => scores[data.views.indexOf(view)];

function spectrum(title, padded) {
  const values = padded.filter(Number.isFinite);
  const ticks = [...values.keys()].filter((place) => place === 0 || place % 4 === 3 || values.length <= 4).map((place) => [place + 0.5, place + 1]);
  const titleOf = (value, place) => `λ${place + 1} = ${signed(value)}`;
  return [make("h5", {}, title), barChart({ values, ticks, xTitle: "Rank", yTitle: "Eigenvalue", titleOf })];
}

function scoreTable(feature) {
  const [chosen, scored] = feature.halves;
  if (!scored) return [note("It is active in too few documents, or too rarely, to hold some out, so there is no r for its own metric.")];
  const shares = feature.view_shares;
  const rows = data.scores.map(({ title, r, view }) => {
    const cells = [title, fixed(feature.r[r]), ...(shares ? [view ? percent(ofView(shares, view)) : ""] : [])];
    return view === bestView(feature) ? cells.map((cell) => make("b", {}, cell)) : cells;
  });
  const headings = ["Prediction of the real output", "r"];
  const about = `The metric and the regression come from ${amount(chosen)} of its tokens. Pearson's r is on ${amount(scored)} from other documents.`;
  if (!shares) return [table(headings, rows), note(about)];
  return [
    table([...headings, "Nonlinear share"], [...rows, ["Control: two random pairs", "", percent(feature.random_share)]]),
    note(about, " Of the variance that the best of the three baselines leaves there, the nonlinear share is the part that two pairs explain. For it they get new weights and a linear term, so it can be above zero where their r is below a baseline's."),
  ];
}

function spectrumSection(feature) {
  const heading = make("h4", {}, "Spectrum");
  const chart = (view) => spectrum(VIEWS[view].title, feature[`${view}_values`]);
  return feature.own_values ? [heading, columns(...bestFirst(feature).map(chart)), ...scoreTable(feature)] : [heading, ...chart("weights")];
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

function carriers(feature, view, place) {
  const [neurons, shares] = ["neurons", "shares"].map((key) => feature[`${view}_carriers_${key}`]?.[place]);
  if (!neurons || !shares.every(Number.isFinite)) return [];
  const rest = 1 - sum(shares);
  return [note(`The neurons that carry it are ${neurons.map((neuron, at) => `${neuron} (${percent(shares[at])})`).join(", ")}, and all others (${percent(rest)}).`)];
}

function directions(feature, view) {
  if (view === "own" && !feature.halves[0]) return [note("It is never active on this text, so it has no metric of its own.")];
  const values = feature[`${view}_values`].slice(0, data.eigenvectors).filter((value) => Number.isFinite(value) && value !== 0);
  const block = (key, ...rest) => Object.assign(fold(`${view}-${key}`, ...rest), { className: "direction" });
  const { noun } = wording(feature);
  const blocks = values.map((value, place) => {
    const title = `Eigenvector ${place + 1}, λ = ${signed(value)}: far from zero, it ${value > 0 ? "raises" : "lowers"} the ${noun}`;
    return block(place, place < 2, title, ...carriers(feature, view, place), bothEnds(feature, view, place));
  });
  const [positive, negative] = feature[`${view}_product`];
  if (positive !== NOTHING) {
    const about = `These two add up to (a · x)(b · x). That raises the ${noun} where a and b have the same sign, and lowers it where they differ.`;
    const factor = (name, place) => [make("h5", {}, `Direction ${name}`), bothEnds(feature, view, data.eigenvectors + place)];
    const title = `Eigenvectors ${positive + 1} and ${negative + 1} as a product of two directions`;
    blocks.push(block("product", true, title, note(about), ...factor("a", 0), ...factor("b", 1)));
  }
  return [note(VIEWS[view].about), ...blocks];
}

function whyItLeads(feature) {
  const [best, other] = bestFirst(feature);
  const scores = feature.by_share ? feature.view_shares : feature.view_r;
  if (!scores.some(Number.isFinite)) return `Neither view has a score on held-out text, so the one ${VIEWS[best].name} comes first.`;
  const [measure, written] = feature.by_share ? ["a nonlinear share of", percent] : ["r =", fixed];
  const score = (view) => `${written(ofView(scores, view))} ${VIEWS[view].name}`;
  return `Of these two views, the one that does better on held-out text comes first: two eigenpairs reach ${measure} ${score(best)}, against ${score(other)}.`;
}

// `redrawn` is called when the reader has picked another view.
function eigenvectorSection(feature, redrawn) {
  const first = visit.panel.view ?? bestView(feature);
  const panel = make("div", { id: "directions" }, ...directions(feature, first));
  const option = (view) => {
    const onchange = () => {
      visit.panel.view = view;
      panel.replaceChildren(...directions(feature, view));
      redrawn();
    };
    return make("label", {}, make("input", { type: "radio", name: "view", value: view, checked: view === first, onchange }), ` ${VIEWS[view].title}`);
  };
  return [
    make("h4", {}, "Eigenvectors"),
    note("An eigenvector v adds λ (v · x)² for the MLP's input x. Each end lists the tokens that lie farthest out on average, and then the passages that lie farthest out, each with its v · x."),
    make("p", { id: "best-view" }, whyItLeads(feature)),
    make("fieldset", { ariaLabel: "View" }, ...bestFirst(feature).map(option)),
    panel,
  ];
}
