// Where a feature is active, and what it does to the logits.
const isDirection = ({ side }) => Boolean(data.sides[side].names);

// A token or direction has a value everywhere, of either sign, so it does not fire.
const WORDING = {
  feature: {
    noun: "feature",
    firesOn: "fires on",
    heading: "What it fires on",
    activeTokens: "its active tokens",
    value: "Activation",
    shades: "The number is the peak activation, and a darker token is more active.",
    quantiles: "The percentage says how many of its firings are weaker than the marked token. The activation is in brackets.",
  },
  direction: {
    noun: "output",
    firesOn: "highest on",
    heading: "Where it is highest",
    activeTokens: `its highest ${percent(data.strongestShare)} of tokens`,
    value: "Output",
    shades: "The number is the peak value. Red is above zero, and blue below.",
    quantiles: "The percentage says on how many tokens it is lower than on the marked one. Its value there is in brackets.",
  },
};
const wording = (feature) => WORDING[isDirection(feature) ? "direction" : "feature"];
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const labelTitle = (feature) => (data.hasProfiles ? capitalised(wording(feature).firesOn) : "Peaks on");
const withoutLabel = (feature) => (isDirection(feature) ? "never above zero" : "never active");

function density(feature) {
  if (isDirection(feature)) return `It was measured on ${amount(feature.count)} of ${amount(data.tokens)} tokens, and counts as active on the ${percent(data.strongestShare)} of those where it is highest. The label counts those tokens, so it favours common words.`;
  if (feature.count === undefined) return "";
  return `It is active on ${amount(feature.count)} of ${amount(data.tokens)} tokens, a density of ${percent(feature.count / data.tokens)}.`;
}

function histogram(feature) {
  const [low, high] = feature.activity_span;
  const counts = feature.activity_histogram;
  const at = (place) => amount(low + ((high - low) * place) / counts.length);
  return barChart({
    values: counts,
    ticks: [0, counts.length / 2, counts.length].map((place) => [place, at(place)]),
    xTitle: wording(feature).value,
    yTitle: "Sampled tokens",
    titleOf: (count, place) => `${at(place)} to ${at(place + 1)}: ${count} tokens`,
  });
}

function firingSection(feature) {
  return [
    make("h4", {}, wording(feature).heading),
    columns(
      [histogram(feature)],
      [
        make("h5", {}, `Share of ${wording(feature).activeTokens}`),
        chips(feature.activity_fires_on_tokens, feature.activity_fires_on_shares, percent),
        make("h5", {}, "The token before"),
        chips(feature.activity_fires_after_tokens, feature.activity_fires_after_shares, percent),
      ],
    ),
  ];
}

function logitSection(feature) {
  const side = (title, end) => [make("h5", {}, title), chips(feature.logits_tokens[end], feature.logits_values[end], signed)];
  const source = feature.side === "in" ? "the direction of the residual stream that it stands for" : "its direction";
  return [
    make("h4", {}, "Logits"),
    note(`The direct effect of ${source}, from the weights alone. Later layers may undo it.`),
    columns(side("Raises", 0), side("Lowers", 1)),
  ];
}

const peakOf = (feature, place) => feature.contexts_values[place][data.before];

function shade(feature, value) {
  const scale = Math.max(peakOf(feature, 0), -(feature.activity_span?.[0] ?? 0)) || 1;
  return tint(Math.sign(value) * 0.08 + (0.7 * value) / scale);
}

// The places of those that exist.
const topContexts = (feature) => [...feature.contexts_tokens.keys()].filter((place) => peakOf(feature, place) > 0);

function topContext(feature, place) {
  const values = feature.contexts_values[place];
  return context(amount(peakOf(feature, place)), feature.contexts_tokens[place], (at) => (values[at] ? shade(feature, values[at]) : null));
}

// Each has its `quantile`, its `tokens`, and the `value` on the marked one.
function quantileExamples(feature) {
  const example = (row) => (passage, place) => (passage === NOTHING ? [] : [{ quantile: data.quantiles[row], tokens: feature.passage(passage), value: feature.activity_values[row][place] }]);
  return (feature.activity_passages ?? []).flatMap((passages, row) => passages.flatMap(example(row)));
}

const markedContext = (label, tokens, style) => context(label, tokens, (at) => (at === data.before ? style : null));

function contextSection(feature) {
  const top = topContexts(feature).map((place) => topContext(feature, place));
  const parts = [make("h4", {}, "Top contexts"), note(top.length ? wording(feature).shades : "It is never above zero on this text."), ...top];
  const lines = quantileExamples(feature).map(({ quantile, tokens, value }) => {
    const line = markedContext(percent(quantile), tokens, shade(feature, value));
    line.append(make("span", { className: "quiet" }, `  (${amount(value)})`));
    return line;
  });
  return lines.length ? [...parts, make("h4", {}, "Contexts by quantile"), note(wording(feature).quantiles), ...lines] : parts;
}
