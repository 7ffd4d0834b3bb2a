// The address names the open feature. The list's settings are kept with each step of the history.
const find = (selector) => document.querySelector(`#explorer ${selector}`);
const settingsFor = (side) => ({ side, query: "", column: data.sides[side].firstColumn, descending: data.sides[side].descending, page: 0 });
let settings = { ...settingsFor("out"), view: "weights" };
let open = null;
let turn = 0; // a slow load must not overwrite a later one

function addressed() {
  const [, side, id] = location.hash.match(/^#(out|in)-(\d+)$/) ?? [];
  return side ? { side, id: Number(id) } : null;
}

const exists = ({ side, id }) => id < (data.sides[side]?.labels.length ?? 0);
const showProblem = ({ message }) => find("#feature").replaceChildren(make("p", { className: "notice" }, message));

// With `reveal`, the list turns to the open feature, and drops a search that hides it.
async function drawList(reveal = false) {
  if (reveal && open.side !== settings.side) Object.assign(settings, settingsFor(open.side));
  const { side } = settings;
  const arrays = await pack(`list-${side}`);
  if (side !== settings.side) return;
  let found = listed(settings, arrays);
  if (reveal && !found.ids.includes(open.id)) found = listed(Object.assign(settings, { query: "" }), arrays);
  const { ids, valueOf, hits } = found;
  if (reveal) settings.page = Math.floor(ids.indexOf(open.id) / PAGE);
  settings.page = Math.max(0, Math.min(settings.page, Math.ceil(ids.length / PAGE) - 1));
  const first = settings.page * PAGE;
  const page = ids.slice(first, first + PAGE);

  const hadFocus = find("#features").contains(document.activeElement);
  const heading = (text, className) => make("th", { className }, text);
  const about = hits ? "Match" : data.sides[side].names ? "Output" : data.labelTitle;
  find("#features thead").replaceChildren(make("tr", {}, heading("No.", "number"), heading(about, ""), heading("Value", "amount")));
  const written = data.sides[side].isShare[settings.column] ? percent : amount;
  find("#features tbody").replaceChildren(...page.map((id) => featureRow(side, id, written(valueOf(id)), hits?.get(id), open?.side === side && open.id === id)));
  if (hadFocus) find("#features [aria-current] a")?.focus({ preventScroll: true });
  find("#found").textContent = ids.length ? `${amount(first + 1)} to ${amount(first + page.length)} of ${amount(ids.length)}` : whyNoneFound(settings.query);
  drawControls();
  return ids;
}

function drawControls() {
  const { side, query, column, descending } = settings;
  if (find("#sort").dataset.side !== side) find("#sort").replaceChildren(...data.sides[side].columns.map((title) => make("option", {}, title)));
  find("#sort").dataset.side = side;
  find("#sort").selectedIndex = column;
  find("#side").value = side;
  if (find("#search").value !== query) find("#search").value = query;
  Object.assign(find("#direction"), { textContent: descending ? "↓" : "↑", title: descending ? "Highest first" : "Lowest first" });
}

function remember(changes) {
  Object.assign(settings, changes);
  history.replaceState({ settings, open }, "");
}

async function change(changes) {
  remember({ page: 0, ...changes });
  return drawList().catch(showProblem);
}

async function follow() {
  const mine = ++turn;
  const wanted = addressed();
  const scroll = history.state?.scroll;
  if (history.state) settings = { ...history.state.settings };
  if (wanted && !exists(wanted)) {
    open = null;
    await drawList();
    const count = data.sides[wanted.side]?.labels.length;
    const kind = wanted.side === "out" ? "output" : "input";
    throw new Error(count ? `There is no ${kind} feature ${wanted.id}. They run from 0 to ${count - 1}.` : "This run has no input features.");
  }
  const before = open;
  // An address of a section leaves the feature as it is.
  open = wanted ?? history.state?.open ?? open ?? { side: "out", id: listed(settingsFor("out"), await pack("list-out")).ids[0] };
  const feature = await loadFeature(open.side, open.id);
  if (mine !== turn) return;
  const hadFocus = find("#feature").contains(document.activeElement);
  await drawList(true);
  remember({});
  if (!wanted && before?.side === open.side && before.id === open.id) return;
  find("#feature").replaceChildren(...featurePanel(feature, settings.view, (view) => remember({ view })));
  if (hadFocus) find("#feature h3").focus({ preventScroll: true });
  if (scroll !== undefined) scrollTo(0, scroll);
  else if (wanted) bringIntoView();
}

// The page moves only if the feature's heading or its row is out of sight.
function bringIntoView() {
  const isHidden = (element) => element.getBoundingClientRect().top < 0 || element.getBoundingClientRect().bottom > innerHeight;
  const row = find("#features [aria-current]");
  if (isHidden(find("#feature h3")) || isHidden(row)) find("#feature").parentElement.scrollIntoView();
  row.scrollIntoView({ block: "nearest" });
  find("#feature h3").scrollIntoView({ block: "nearest" });
}

async function stepThroughList(event, from) {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const { ids } = listed(settings, await pack(`list-${settings.side}`));
  const id = ids[ids.indexOf(from) + step];
  if (id !== undefined) location.hash = `#${settings.side}-${id}`;
}

find("#search").oninput = ({ target }) => change({ query: target.value });
find("#search").onkeydown = async (event) => {
  if (event.key !== "Enter") return stepThroughList(event, open?.side === settings.side ? open.id : NOTHING);
  const [, side, number] = event.target.value.trim().match(TYPED_FEATURE) ?? [];
  const id = number ?? (await drawList())[0];
  if (id !== undefined) location.hash = `#${side ?? settings.side}-${Number(id)}`;
};
find("#side").onchange = ({ target }) => change(settingsFor(target.value));
find("#sort").onchange = ({ target }) => change({ column: target.selectedIndex });
find("#direction").onclick = () => change({ descending: !settings.descending });
for (const button of document.querySelectorAll("#explorer [data-step]")) {
  button.onclick = () => change({ page: settings.page + Number(button.dataset.step) });
}
find("#features").onkeydown = (event) => stepThroughList(event, Number(event.target.textContent));
// Back returns to the link that was followed.
find("#feature").onclick = ({ target }) => {
  if (target.closest("a")) history.replaceState({ ...history.state, scroll: scrollY }, "");
};
addEventListener("hashchange", () => follow().catch(showProblem));
follow().catch(showProblem);
