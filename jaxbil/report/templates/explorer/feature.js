// The panel of one feature.
function featurePanel(feature, view, chooseView) {
  const { side, id } = feature;
  const kind = side === "in" ? "Input feature" : isDirection(feature) ? "Output" : "Output feature";
  const label = data.sides[side].labels[id];
  const head = [
    make("h3", { tabIndex: -1 }, `${kind} ${nameOf(side, id)}`),
    make("p", { className: "label" }, label ? `${data.labelTitle} ${label}` : "Never active on this text"),
    note(density(feature)),
  ];
  if (!data.hasProfiles) {
    const rest = side === "out" ? [...spectrumSection(feature), ...studySection(feature)] : drivesSection(feature);
    return [...head, ...contextSection(feature), ...rest];
  }
  const activity = [...(label ? firingSection(feature) : []), ...logitSection(feature), ...contextSection(feature)];
  if (side === "in") return [...head, ...activity, ...drivesSection(feature)];
  const sections = [
    ...activity,
    ...inputSection(feature),
    ...spectrumSection(feature),
    ...eigenvectorSection(feature, view, chooseView),
    ...studySection(feature),
  ];
  return [...head, shortcuts(sections), ...sections];
}

// Buttons and not links, since the address must stay the feature's.
function shortcuts(sections) {
  const headings = sections.filter((part) => part.tagName === "H4");
  const shortcut = (name) => {
    const heading = Object.assign(headings.find((one) => one.textContent.startsWith(name)), { tabIndex: -1 });
    const onclick = () => {
      heading.focus({ preventScroll: true });
      heading.scrollIntoView();
    };
    return make("button", { type: "button", onclick }, name);
  };
  return make("p", { className: "shortcuts" }, ...["Logits", "Top contexts", "Inputs", "Spectrum", "Eigenvectors"].map(shortcut));
}
