// Where a feature is active, and what it does to the logits.
const isDirection = (feature) => Boolean(data.sides[feature.side].names);

function density(feature) {
  if (isDirection(feature)) return `It has a value on all ${amount(data.tokens)} tokens, and counts as active on the ${percent(data.strongestShare)} where that is highest. The label counts those tokens, so it favours common words.`;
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
    xTitle: isDirection(feature) ? "Output" : "Activation",
    yTitle: "Sampled tokens",
    titleOf: (count, place) => `${at(place)} to ${at(place + 1)}: ${count} tokens`,
  });
}

function firingSection(feature) {
  return [
    make("h4", {}, "What it fires on"),
    columns(
      [histogram(feature)],
      [
        make("h5", {}, "Share of its active tokens"),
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

function contextSection(feature) {
  const peaks = feature.contexts_values.map((values) => values[data.before]);
  const shade = (value) => (value > 0 ? tint(0.08 + (0.7 * value) / (peaks[0] || 1)) : null);
  const top = feature.contexts_tokens.map((tokens, place) => context(amount(peaks[place]), tokens, (at) => shade(feature.contexts_values[place][at])));
  const parts = [
    make("h4", {}, "Top contexts"),
    note(peaks[0] > 0 ? "The number is the peak activation, and a darker token is more active." : "It is never above zero on this text."),
    ...top.filter((_, place) => peaks[place] > 0),
  ];
  if (!feature.activity_passages) return parts;

  const atQuantile = (quantile, row) =>
    feature.activity_passages[row].flatMap((passage, place) => {
      if (passage === NOTHING) return [];
      const value = feature.activity_values[row][place];
      const line = context(percent(quantile), feature.passage(passage), (at) => (at === data.before ? shade(value) ?? tint(-0.3) : null));
      line.append(make("span", { className: "quiet" }, `  (${amount(value)})`));
      return [line];
    });
  const lines = data.quantiles.flatMap(atQuantile);
  const about = note("The percentage says how many of its firings are weaker than the marked token. The activation is in brackets.");
  return lines.length ? [...parts, make("h4", {}, "Contexts by quantile"), about, ...lines] : parts;
}
