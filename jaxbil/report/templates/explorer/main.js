// The address names the open feature. This follows it, and answers the controls.
let shown = null; // the feature in the panel
let featureAddress = ""; // the last that was followed, if it named a feature
let turn = 0; // a slow load must not overwrite a later one

function addressed() {
  const [, side, id] = location.hash.match(/^#(out|in)-(\d+)$/) ?? [];
  return side ? { side, id: Number(id) } : null;
}

function showProblem({ message }) {
  shown = null;
  find("#feature").replaceChildren(make("p", { className: "notice" }, message));
}

function markAndRemember() {
  if (shown) showMatches(find("#feature"), shown, plainQuery(visit.list));
  remember();
}

// With `reveal`, the list turns to the open feature, and drops a search that hides it.
async function drawList(reveal = false) {
  const { open } = visit;
  if (reveal && open.side !== visit.list.side) visit.list = listFor(open.side);
  const { list } = visit;
  const arrays = await pack(`list-${list.side}`);
  if (list !== visit.list) return [];
  let found = listed(list, arrays);
  if (reveal && !found.ids.includes(open.id)) found = listed(Object.assign(list, { query: "" }), arrays);
  if (reveal) list.page = Math.floor(found.ids.indexOf(open.id) / PAGE);
  list.page = Math.max(0, Math.min(list.page, Math.ceil(found.ids.length / PAGE) - 1));
  drawRows(list, arrays, found);
  drawControls(list);
  return found.ids;
}

async function change(changes, reveal = false) {
  visit.list = { ...visit.list, page: 0, ...changes };
  const ids = await drawList(reveal).catch(showProblem);
  markAndRemember();
  return ids ?? [];
}

async function loadExisting({ side, id }) {
  const count = data.sides[side]?.labels.length;
  if (id < count) return loadFeature(side, id);
  const kind = side === "in" ? "input feature" : isDirection({ side }) ? "output" : "output feature";
  throw new Error(count ? `There is no ${kind} ${id}. They run from 0 to ${count - 1}.` : "This run has no input features.");
}

async function follow() {
  const mine = ++turn;
  const saved = history.state?.visit ? history.state : null;
  const wanted = addressed();
  const section = [...document.querySelectorAll("[id]")].find(({ id }) => `#${encodeURI(id)}` === location.hash);
  shownAddress = null;
  // A link to a section moves the page, and leaves the feature and its address as they are.
  if (!saved && !wanted && featureAddress) history.replaceState(null, "", featureAddress);
  featureAddress = addressed() ? location.hash : "";

  const isNew = !saved && (Boolean(wanted) || !visit.open);
  if (saved) visit = structuredClone(saved.visit);
  else if (wanted) visit = { list: visit.list, open: wanted, panel: untouchedPanel() };
  const { list } = visit;
  let feature, problem;
  try {
    const first = async () => ({ side: "out", id: listed(listFor("out"), await pack("list-out")).ids[0] });
    const open = visit.open ?? (await first());
    visit.open ??= open;
    feature = await loadExisting(open);
  } catch (error) {
    problem = error;
  }
  if (mine !== turn) return;
  const hadFocus = find("#feature").contains(document.activeElement);
  await drawList(isNew && !problem && list === visit.list); // the reader may have begun a search meanwhile
  if (mine !== turn) return;

  shown = feature;
  if (problem) showProblem(problem);
  else find("#feature").replaceChildren(...featurePanel(feature, markAndRemember));
  if (shown) showMatches(find("#feature"), shown, plainQuery(visit.list));
  if (hadFocus) find("#feature h3")?.focus({ preventScroll: true });
  if (saved) scrollTo(0, saved.scroll);
  else if (section) section.scrollIntoView();
  else if (wanted && !problem) bringIntoView();
  shownAddress = location.hash;
  remember();
}

// The page moves only if the feature's heading or its row is out of sight.
function bringIntoView() {
  const isHidden = (element) => element.getBoundingClientRect().top < 0 || element.getBoundingClientRect().bottom > innerHeight;
  const row = find("#features [aria-current]");
  if (isHidden(find("#feature h3")) || (row && isHidden(row))) find("#feature").parentElement.scrollIntoView();
  row?.scrollIntoView({ block: "nearest" });
  find("#feature h3").scrollIntoView({ block: "nearest" });
}

function go(side, id) {
  remember();
  location.hash = `#${side}-${id}`;
}

async function stepThroughList(event, from) {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const { list } = visit;
  const { ids } = listed(list, await pack(`list-${list.side}`));
  const id = ids[ids.indexOf(from) + step];
  if (id !== undefined) go(list.side, id);
}

// A new search starts with the best matches. A column that is picked during it stays while the word is edited.
find("#search").oninput = ({ target }) => change({ query: target.value, byMatch: visit.list.byMatch || !plainQuery(visit.list) });
find("#search").onkeydown = async (event) => {
  const { list, open } = visit;
  if (event.key !== "Enter") return stepThroughList(event, open?.side === list.side ? open.id : NOTHING);
  const [, side = list.side, number] = plainQuery(list).match(TYPED_FEATURE) ?? [];
  // A number is a jump and no search, so Back should not return to it.
  const [first] = await (number ? change({ query: "" }, Boolean(shown)) : change({}));
  const id = number ?? first;
  if (id !== undefined) go(side, Number(id));
};
find("#side").onchange = ({ target }) => change({ ...listFor(target.value), query: visit.list.query, byMatch: true });
find("#sort").onchange = ({ target }) => {
  const column = Number(target.value);
  change(column === BEST_MATCH ? { byMatch: true } : { byMatch: false, column });
};
find("#direction").onclick = () => change({ descending: !visit.list.descending });
for (const button of document.querySelectorAll("#explorer [data-step]")) {
  button.onclick = () => change({ page: visit.list.page + Number(button.dataset.step) });
}
find("#features").onkeydown = (event) => stepThroughList(event, Number(event.target.textContent));
// Two steps of the history can have the same address, and only popstate tells of a move between them.
addEventListener("popstate", () => history.state && follow().catch(showProblem));
addEventListener("hashchange", () => history.state || follow().catch(showProblem));
follow().catch(showProblem);
