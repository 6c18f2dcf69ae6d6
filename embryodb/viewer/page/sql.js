// The SQL box of a served page.
"use strict";

let lastAsked = {};

/** The answer to a query for the specimens on show, or one with an `error`. */
function ask({ main, other }, query) {
  const asked = JSON.stringify([main.specimen.name, other?.specimen.name, main.specimen.commit, query]);
  if (lastAsked.asked !== asked) {
    const answer = main.specimen.post("sql", query, { other: other?.specimen.name ?? "" });
    lastAsked = { asked, answer: answer.catch((error) => ({ error: error.message })).then(showAnswer) };
    $("query").value = query;
    $("sql").open = true;
    $("answer").replaceChildren("Running…");
  }
  return lastAsked.answer;
}

/** What an answer means in a side: `values` by row, and the `frames` that have any. */
const answerIn = (answer, side) => answer?.specimens?.find(({ name }) => name === side.specimen.name);

function showAnswer(answer) {
  $("answer").replaceChildren(...(answer.error ? [element("pre", { role: "alert" }, answer.error)] : tableOf(answer)));
  return answer;
}

function tableOf({ columns, rows, count }) {
  const cells = (tag, values) => values.map((value) => element(tag, {}, value ?? ""));
  const names = columns.map((name) => name.toLowerCase());
  const located = names.includes("name") || (names.includes("specimen") && names.some((name) => NUMBERED.has(name)));
  const line = (row) => {
    const keys = Object.fromEntries(names.map((name, at) => [name, row[at]]));
    return element("tr", located ? pressable(() => visitResult(keys)) : {}, ...cells("td", row));
  };
  const table = element("table", {}, element("tr", {}, ...cells("th", columns)), ...rows.map(line));
  return [counted(count, "row"), table];
}

const NUMBERED = new Set(["cell", "nucleus"]);

function visitResult({ specimen: name, nucleus, cell, name: cellName, frame }) {
  return busy(async () => {
    const keys = name ? { nucleus, cell, name: cellName, frame } : { name: cellName, frame };
    if (name && name !== page.display.main.specimen.name) await showSpecimen(name);
    const { specimen } = page.display.main;
    if (name && name !== specimen.name) return;
    const place = await specimen.post("locate", JSON.stringify(keys));
    if (!place) throw new Error(`That row is about no nucleus of ${specimen.name}.`);
    await visit(place.cell, place.index, true);
  });
}

/** If no row is about the frame on show, go to the nearest that one is about. */
async function runQuery() {
  lastAsked = {};
  await change({ sql: $("query").value || null, colour: "sql" });
  const { answer, timed } = page.display;
  const frames = answerIn(answer, timed)?.frames;
  if (frames && !frames.includes(timed.index)) await goTo(frames[nearest(frames, timed.index)]);
}

function watchSql({ answers }) {
  $("sql").hidden = !answers;
  $("ask").onsubmit = (event) => {
    event.preventDefault();
    busy(runQuery);
  };
  $("query").onkeydown = ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) $("ask").requestSubmit();
  };
}
