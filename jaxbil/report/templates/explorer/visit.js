// What the reader has done at one step of the history. It is kept with that step, so Back and a reload return to it.
const NUMBER_COLUMN = 0;
const SCROLL_PAUSE = 150; // in ms: browsers limit how often the history may be written

function listFor(side) {
  const column = data.sides[side].firstColumn;
  return { side, query: "", byMatch: false, column, descending: column !== NUMBER_COLUMN, page: 0 };
}

// `view` is null until the reader picks one, and `folds` has those that they opened or closed.
const untouchedPanel = () => ({ view: null, folds: {} });

let visit = { list: listFor("out"), open: null, panel: untouchedPanel() };
let shownAddress = null; // null while a step loads, when the page still shows the one before

function remember() {
  if (location.hash === shownAddress) history.replaceState({ visit, scroll: scrollY }, "");
}

// `key` tells it from the panel's other folds.
function fold(key, isOpenAtFirst, title, ...parts) {
  const { folds } = visit.panel;
  const isOpen = () => folds[key] ?? isOpenAtFirst;
  const ontoggle = ({ target }) => {
    if (target.open === isOpen()) return;
    folds[key] = target.open;
    remember();
  };
  return make("details", { open: isOpen(), ontoggle }, make("summary", {}, title), ...parts);
}

let scrollTimer;
addEventListener("scroll", () => {
  clearTimeout(scrollTimer);
  scrollTimer = setTimeout(remember, SCROLL_PAUSE);
});
addEventListener("click", ({ target }) => target.closest("a") && remember(), true); // before the link is followed
