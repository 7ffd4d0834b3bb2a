// The list of features: its order, one page of rows, and its controls.
const PAGE = 15;
const BEST_MATCH = -1; // in the menu of columns
const find = (selector) => document.querySelector(`#explorer ${selector}`);

const valueAt = ({ columns: { values, shape } }, id, column) => values[id * shape[1] + column];

// The `ids` to list, in order, and a search's `hits`. Where those give the order, the column breaks ties.
function listed(list, arrays) {
  const { side, column, descending, byMatch } = list;
  const valueOf = (id) => valueAt(arrays, id, column);
  // A share far above 100% explains no more than one far below it.
  const keyOf = data.sides[side].columns[column].is_best_at_one ? (id) => -Math.abs(1 - valueOf(id)) : valueOf;
  const byColumn = (a, b) => Number.isNaN(keyOf(a)) - Number.isNaN(keyOf(b)) || (descending ? -1 : 1) * (keyOf(a) - keyOf(b)) || a - b;
  if (!plainQuery(list)) return { ids: [...data.sides[side].labels.keys()].sort(byColumn) };
  const hits = search(side, arrays, plainQuery(list));
  const byScore = (a, b) => hits.get(b).score - hits.get(a).score || byColumn(a, b);
  return { ids: [...hits.keys()].sort(byMatch ? byScore : byColumn), hits };
}

function whyNoneFound(query) {
  return TYPED_FEATURE.test(query) ? "Press Enter to open it." : "None found. The search matches single tokens, so try part of a word.";
}

function featureRow(list, id, valueText, hit) {
  const { side } = list;
  const { names, labels } = data.sides[side];
  const label = labels[id] ? `${names ? `${labelTitle(list)} ` : ""}${withoutShares(labels[id])}` : withoutLabel(list);
  const about = hit ? aboutHit(side, hit, plainQuery(list)) : [label];
  const anchor = make("a", { href: `#${side}-${id}` }, id);
  const row = make(
    "tr",
    { title: labels[id], onclick: (event) => event.target === anchor || anchor.click() },
    make("td", {}, anchor),
    make("td", {}, ...(names ? [names[id], make("small", {}, ...about)] : about)),
    make("td", { className: "amount" }, valueText),
  );
  if (visit.open?.side === side && visit.open.id === id) row.setAttribute("aria-current", "true");
  return row;
}

function drawRows(list, arrays, { ids, hits }) {
  const { names, columns, mainColumn } = data.sides[list.side];
  const column = list.column === NUMBER_COLUMN ? mainColumn : list.column; // each row has its number already
  const written = columns[column].is_percent ? percent : amount;
  const first = list.page * PAGE;
  const page = ids.slice(first, first + PAGE);

  const hadFocus = find("#features").contains(document.activeElement);
  const headings = [
    make("th", {}, "No."),
    make("th", {}, names ? "Output" : hits ? "Match" : labelTitle(list)),
    make("th", { className: "amount", title: columns[column].title }, columns[column].heading),
  ];
  find("#features thead").replaceChildren(make("tr", {}, ...headings));
  find("#features tbody").replaceChildren(...page.map((id) => featureRow(list, id, written(valueAt(arrays, id, column)), hits?.get(id))));
  if (hadFocus) find("#features [aria-current] a")?.focus({ preventScroll: true });
  find("#found").textContent = ids.length ? `${amount(first + 1)} to ${amount(first + page.length)} of ${amount(ids.length)}` : whyNoneFound(plainQuery(list));
}

function drawControls(list) {
  const { side, query, column, descending } = list;
  const byMatch = list.byMatch && Boolean(plainQuery(list));
  const options = data.sides[side].columns.map(({ title }, value) => make("option", { value }, title));
  if (plainQuery(list)) options.unshift(make("option", { value: BEST_MATCH }, "best match"));
  const menu = find("#sort");
  if (menu.textContent !== options.map((option) => option.textContent).join("")) menu.replaceChildren(...options);
  menu.value = byMatch ? BEST_MATCH : column;
  find("#side").value = side;
  if (find("#search").value !== query) find("#search").value = query;
  Object.assign(find("#direction"), { textContent: descending || byMatch ? "↓ descending" : "↑ ascending", disabled: byMatch });
}
