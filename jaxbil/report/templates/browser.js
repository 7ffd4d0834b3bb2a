// Only one page of rows is ever in the document. Text goes in through append, never as HTML.
(() => {
  const data = JSON.parse(document.getElementById("browser-data").textContent);
  const find = (selector) => document.querySelector(`#browser ${selector}`);
  const PAGE = 12;
  const view = { side: "out", column: data.columns.indexOf("Strength"), descending: true, page: 0 };

  const make = (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };
  const shown = (value) => (value === null ? "" : String(value));
  const link = (side, id) => make("button", { className: "link", onclick: () => open(side, id) }, `${id} ${data.peaks[side][id].slice(0, 24)}`);
  const tint = (share) => `background: rgba(${share > 0 ? "214, 96, 77" : "67, 147, 195"}, ${Math.abs(share)})`;
  const sides = {
    out: { columns: data.columns, rows: data.rows },
    in: { columns: ["Feature", "Top activation"], rows: data.contexts.in?.map((own, id) => [id, own[0]?.[0] ?? null]) },
  };

  function list() {
    const { columns, rows } = sides[view.side], peaks = data.peaks[view.side];
    const query = find("input").value.trim().toLowerCase(), c = view.column, sign = view.descending ? -1 : 1;
    const found = rows.filter(([id]) => String(id) === query || peaks[id].toLowerCase().includes(query));
    found.sort((a, b) => (a[c] === null) - (b[c] === null) || sign * (a[c] - b[c]));
    view.page = Math.max(0, Math.min(view.page, Math.ceil(found.length / PAGE) - 1));
    const first = view.page * PAGE, page = found.slice(first, first + PAGE);
    const heading = (name, column) => {
      const onclick = () => update({ column, descending: column !== c || !view.descending, page: 0 });
      return make("th", {}, make("button", { className: "link", onclick }, name, column === c ? (view.descending ? " ↓" : " ↑") : ""));
    };
    const line = (row) => {
      const onclick = () => open(view.side, row[0]);
      const cells = [...row.map(shown), peaks[row[0]].slice(0, 32)].map((text) => make("td", {}, text));
      return make("tr", { onclick, tabIndex: 0, onkeydown: (event) => event.key === "Enter" && onclick() }, ...cells);
    };
    find("thead").replaceChildren(make("tr", {}, ...columns.map(heading), make("th", {}, "Peaks on")));
    find("tbody").replaceChildren(...page.map(line));
    find("#found").textContent = found.length ? `${first + 1} to ${first + page.length} of ${found.length}` : "none found";
    return page;
  }

  function update(changes) {
    Object.assign(view, changes);
    list();
  }

  function contexts(side, id) {
    const lines = data.contexts[side][id].map(([peak, tokens, levels]) => {
      const word = (token, place) => {
        const text = data.words[token].replaceAll("\n", "↵");
        return levels[place] === "0" ? text : make("mark", { style: tint(levels[place] / 12) }, text);
      };
      return make("p", { className: "context" }, make("b", {}, `${peak}  `), ...tokens.map(word));
    });
    return [make("h3", {}, "Top contexts"), ...(lines.length ? lines : ["Never active on this text."])];
  }

  function spectrum(values) {
    const top = Math.abs(values[0]) || 1;
    const bar = (value) => make("div", { title: value, style: `${tint(Math.sign(value))}; height: ${(60 * Math.abs(value)) / top}px` });
    return [make("h3", {}, `Eigenvalues by size, from ${values[0]}; red is positive`), make("div", { className: "bars" }, ...values.map(bar))];
  }

  function interactions({ inputs, matrix, related }) {
    const top = Math.max(...matrix.map(Math.abs)) || 1, size = inputs.length;
    const row = ([id, cluster], i) => {
      const cells = inputs.map(([other], j) => make("td", { title: `${id} x ${other}: ${matrix[i * size + j]}`, style: tint(matrix[i * size + j] / top) }));
      return make("tr", { className: i && cluster !== inputs[i - 1][1] ? "cluster" : "" }, make("th", {}, link("in", id)), ...cells);
    };
    const table = make("div", { className: "scroll" }, make("table", { className: "heat" }, ...inputs.map(row)));
    return [
      ...(size ? [make("h3", {}, "Interactions of input features, in clusters"), table] : []),
      make("h3", {}, "Decoder cosines with other output features"),
      ...related.map(([id, cosine]) => make("div", {}, `${cosine.toFixed(2)} `, link("out", id))),
    ];
  }

  function open(side, id) {
    const parts = [make("h3", { className: "name" }, `${side === "out" ? "Output" : "Input"} feature ${id}`), ...contexts(side, id)];
    if (side === "out") {
      const hint = make("p", { className: "quiet" }, `For this feature's interactions, call jaxbil.Circuits(...).circuit(${id}).`);
      parts.push(...spectrum(data.values[id]), ...(data.circuits[id] ? interactions(data.circuits[id]) : [hint]));
    } else {
      const users = Object.keys(data.circuits).filter((out) => data.circuits[out].inputs.some(([input]) => input === id));
      if (users.length) parts.push(make("h3", {}, "Drives these output features"), ...users.map((out) => make("div", {}, link("out", out))));
    }
    find("#feature").replaceChildren(...parts);
  }

  find("input").oninput = () => update({ page: 0 });
  find("select").onchange = ({ target }) => update({ side: target.value, column: 1, descending: true, page: 0 });
  for (const button of document.querySelectorAll("#browser [data-step]")) button.onclick = () => update({ page: view.page + Number(button.dataset.step) });
  find("select").value = "out"; // a reload restores the menu
  open("out", list()[0]?.[0] ?? 0);
})();
