// The panel of one feature.
const SHORTCUTS = ["Logits", "Top contexts", "Inputs", "Spectrum", "Eigenvectors"];

// `redrawn` is called when a part of it has been replaced.
function featurePanel(feature, redrawn) {
  const { side, id } = feature;
  const kind = side === "in" ? "Input feature" : isDirection(feature) ? "Output" : "Output feature";
  const label = data.sides[side].labels[id];
  const head = [
    make("h3", { tabIndex: -1 }, `${kind} ${nameOf(side, id)}`),
    make("p", { className: "label" }, label ? `${labelTitle(feature)} ${label}` : `${capitalised(withoutLabel(feature))} on this text`),
    note(density(feature)),
    make("div", { id: "reasons" }),
  ];
  const anchor = side === "out" && data.sections[id];
  if (anchor) {
    const section = make("p", {}, make("a", { href: `#${anchor}` }, "Its own section"), " has its verdict, its eigenvectors and where it is highest.");
    return [...head, section, ...inputSection(feature), ...studySection(feature)];
  }
  if (side === "out" && data.findings[id]) head.push(make("p", { id: "finding" }, data.findings[id]));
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
    ...eigenvectorSection(feature, redrawn),
    ...studySection(feature),
  ];
  const hint = data.sides.in ? [] : [make("p", { className: "quiet foot" }, "This run has no input SAE. Give one with --sae-in to see which features drive each output.")];
  return [...head, shortcuts(sections), ...sections, ...hint];
}

// Buttons and not links, since the address must stay the feature's.
function shortcuts(sections) {
  const headings = sections.filter((part) => part.tagName === "H4");
  const shortcut = (name) => {
    const heading = headings.find((one) => one.textContent.startsWith(name));
    if (!heading) return [];
    heading.tabIndex = -1;
    const onclick = () => {
      heading.focus({ preventScroll: true });
      heading.scrollIntoView();
    };
    return make("button", { type: "button", onclick }, name);
  };
  return make("p", { className: "shortcuts" }, ...SHORTCUTS.flatMap(shortcut));
}
