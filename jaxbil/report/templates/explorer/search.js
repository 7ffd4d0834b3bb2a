// The search: which features match a word, and where the open one does.
const EXACT = 10; // added to the score of a whole word, and twice for the feature's name or number
const TYPED_FEATURE = /^#?(?:(out|in)-)?(\d+)$/;
const BYTE_NAME = /<0x\w\w>/g;
const LETTER = /[\p{L}\p{N}]/u;
const EXAMPLES = 3;
const plainWords = data.words.map((text) => text.trim().toLowerCase() || text.replaceAll("\n", "↵"));
const plainQuery = ({ query }) => query.trim().toLowerCase();

function matches(token, query) {
  const text = plainWords[token];
  return text.includes(query) && (query.includes("0x") || text.replace(BYTE_NAME, " ").includes(query)); // "be" must not find <0xBE>
}

// For each feature that matches: its best `score`, and what that rests on. This is a `token`, with its `share` of the
// active tokens and the top contexts that have their `peaks` on it, or else a token that it raises, or a `name`.
function search(side, arrays, query) {
  const hits = new Map();
  const offer = (id, hit) => hit.score > (hits.get(id)?.score ?? 0) && hits.set(id, hit);
  const bonus = plainWords.map((text, token) => (text === query ? EXACT : matches(token, query) ? 0 : null));
  function eachMatch(array, id, use) {
    const width = array?.shape[1];
    for (let place = 0; place < width; place++) {
      const token = array.values[id * width + place];
      if (bonus[token] !== null) use(token, place, id * width + place);
    }
  }
  for (const id of data.sides[side].labels.keys()) {
    const active = [];
    const entry = (token) => active.find((hit) => hit.token === token) ?? active[active.push({ token, share: 0, peaks: 0, score: 0 }) - 1];
    eachMatch(arrays.fires_on, id, (token, _, at) => (entry(token).share += arrays.shares.values[at]));
    eachMatch(arrays.peaks, id, (token) => entry(token).peaks++);
    for (const hit of active) {
      hit.score = bonus[hit.token] + 1 + hit.share + hit.peaks / arrays.peaks.shape[1];
      offer(id, hit);
    }
    eachMatch(arrays.raises, id, (token, place) => offer(id, { token, score: bonus[token] + 1 / (1 + place) }));
  }
  data.sides[side].names?.forEach((name, id) => name.toLowerCase().includes(query) && offer(id, { score: 2 * EXACT, name: "name" }));
  const [, named = side, number] = query.match(TYPED_FEATURE) ?? [];
  if (named === side && Number(number) < data.sides[side].labels.length) offer(Number(number), { score: 2 * EXACT, name: "number" });
  return hits;
}

// What the list says of a hit.
function aboutHit(side, { name, token, share, peaks }, query) {
  if (name) return [`its ${name} matches `, make("mark", {}, query)];
  const marked = make("mark", {}, spelt(token).trim() || "␣");
  const counted = `${peaks} ${peaks === 1 ? "peak" : "peaks"}`;
  if (share) return [`${wording({ side }).firesOn} `, marked, ` ${percent(share)}${peaks ? `, ${counted}` : ""}`];
  return [peaks ? `${counted} on ` : "raises ", marked];
}

// The run's passages in which the feature is active on a wanted token.
function passagesWith(feature, isWanted) {
  const counts = (place) => (token, at) => isWanted(token) && (isDirection(feature) ? at === data.before : feature.contexts_values[place][at] > 0);
  const top = topContexts(feature).filter((place) => feature.contexts_tokens[place].some(counts(place)));
  const lines = top.map((place) => topContext(feature, place));
  if (isDirection(feature)) return lines; // its other passages come from all tokens
  // The strongest of each common token, and those at the ends of its own eigenvectors, have no stored activation.
  const others = [feature.activity_fires_on_passages ?? [], feature.own_passages ?? []].flat(3).filter((number) => number !== NOTHING).map((number) => ({ tokens: feature.passage(number) }));
  const seen = new Set(top.map((place) => String(feature.contexts_tokens[place])));
  for (const { tokens, value } of [...quantileExamples(feature), ...others]) {
    if (!isWanted(tokens[data.before]) || seen.has(String(tokens))) continue;
    seen.add(String(tokens));
    lines.push(markedContext(value ? amount(value) : "> 0", tokens, value ? shade(feature, value) : tint(0.2)));
  }
  return lines;
}

// The matching `tokens` that the feature fires on, peaks on or raises, and the `parts` that say so.
function reasons(feature, query) {
  const found = (tokens = [], values = []) => tokens.flatMap((token, place) => (matches(token, query) ? [{ token, place, value: values[place] }] : []));
  const firesOn = found(feature.activity_fires_on_tokens, feature.activity_fires_on_shares);
  const allPeaks = topContexts(feature).map((place) => feature.contexts_tokens[place][data.before]);
  const peaks = found(allPeaks);
  const raises = found(feature.logits_tokens?.[0], feature.logits_values?.[0]);
  const sentence = (start, items, end) => (items.length ? [make("p", {}, start, ...items.flatMap((item, place) => [place ? ", " : "", ...item]), end)] : []);

  const active = new Set([...firesOn, ...peaks].map(({ token }) => token));
  const lines = passagesWith(feature, (token) => active.has(token)).slice(0, EXAMPLES);
  const parts = [
    ...sentence(`Among ${wording(feature).activeTokens}: `, firesOn.map(({ token, value }) => [word(token), ` ${percent(value)}`]), "."),
    ...sentence(`In ${peaks.length} of its ${allPeaks.length} top contexts, it peaks on `, [...new Set(peaks.map(({ token }) => token))].map((token) => [word(token)]), "."),
    ...lines,
    ...(active.size && !lines.length ? [note("That is counted on a sample of the text. None of the few passages that the run keeps of it is an example.")] : []),
    ...sentence("It raises the logit of ", raises.map(({ token, value, place }) => [word(token), ` by ${amount(value)} (rank ${place + 1})`]), "."),
    ...(raises.length && !active.size ? [note("That comes from the weights, so the word need not be in its passages.")] : []),
  ];
  return { tokens: new Set([...active, ...raises.map(({ token }) => token)]), parts };
}

// The elements of a passage's tokens that spell the query as a whole word, which may take several.
function spelling(passage, query) {
  const owners = [...passage.querySelectorAll("data")].flatMap((element) => Array(element.textContent.toLowerCase().length).fill(element));
  const text = [...new Set(owners)].map((element) => element.textContent.toLowerCase()).join("");
  const elements = [];
  for (let start = text.indexOf(query); start >= 0; start = text.indexOf(query, start + 1)) {
    const end = start + query.length;
    if (!LETTER.test(`${text[start - 1] ?? ""}${text[end] ?? ""}`)) elements.push(...owners.slice(start, end));
  }
  return elements;
}

// Says why the feature is a hit, and marks the word throughout its panel. A longer token is marked only if it is a reason.
function showMatches(panel, feature, query) {
  const { tokens, parts } = query ? reasons(feature, query) : { parts: [] };
  panel.querySelector("#reasons").replaceChildren(...(parts.length ? [make("h5", {}, `Why it matches “${query}”`), ...parts] : []));
  const inWord = new Set(query ? [...panel.querySelectorAll(".context")].flatMap((passage) => spelling(passage, query)) : []);
  for (const element of panel.querySelectorAll("data")) {
    const token = Number(element.value);
    element.classList.toggle("hit", Boolean(query) && (tokens.has(token) || plainWords[token] === query || inWord.has(element)));
  }
}
