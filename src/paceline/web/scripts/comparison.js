// Several runs side by side. The server's `comparison` has every figure and verdict.

import { withOptions } from "./about.js";
import { card, h, note, table } from "./dom.js";

const VERDICTS = {
  same: "same",
  better: "better",
  worse: "worse",
  noise: "within noise",
  unsettled: "too few to tell",
};

/** On a narrow screen each row becomes a block, whose cells carry their columns' names. */
export function foldingTable(headings, rows) {
  const element = table(headings, rows);
  element.classList.add("folding");
  for (const cell of element.querySelectorAll("td")) cell.dataset.column = headings[cell.cellIndex];
  return element;
}

export function comparisonCard(names, { figures, notes }) {
  const cell = (text, change) => {
    const tone = { better: ".good", worse: ".bad" }[change?.verdict] ?? ".muted";
    const words = change && `${change.text.replace("-", "−")} ${VERDICTS[change.verdict]}`;
    return [text, " ", change && h(`span.change${tone}`, {}, words)];
  };
  const rows = figures.map(({ label, texts, changes }) => [
    label,
    ...texts.map((text, n) => cell(text, changes[n])),
  ]);
  const element = card(
    "Side by side",
    foldingTable(["Figure", ...names], rows),
    note([`Changes are against ${names[0]}.`, ...notes].join(" ")),
  );
  element.classList.add("compared");
  return element;
}

export function differencesCard(names, { differences }) {
  const rows = Object.entries(differences).map(([label, values]) => [withOptions(label), ...values]);
  const listed = rows.length
    ? foldingTable(["Given", ...names], rows)
    : note("The runs were given the same settings, step cost and workload.");
  return card("What differs", listed);
}
