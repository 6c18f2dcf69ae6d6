// What only a served page has: the SQL box, and segmenting a dropped image.
"use strict";

let lastAsked = {};

/** The answer to a query, or one with an `error`. */
function ask(specimen, query) {
  if (lastAsked.specimen !== specimen || lastAsked.query !== query) {
    lastAsked = { specimen, query, answer: post("sql", specimen, query).catch((error) => ({ error: error.message })) };
    $("query").value = query;
    $("sql").open = true;
    $("answer").replaceChildren("Running…");
    lastAsked.answer.then(showAnswer);
  }
  return lastAsked.answer;
}

function showAnswer({ error, columns, rows, count }) {
  if (error) return $("answer").replaceChildren(element("pre", { role: "alert" }, error));
  const line = (tag, values) => element("tr", {}, ...values.map((value) => element(tag, {}, value ?? "")));
  const table = element("table", {}, line("th", columns), ...rows.map((row) => line("td", row)));
  $("answer").replaceChildren(counted(count, "row"), table);
}

async function segmentDropped(file) {
  if (!file) return;
  tell(`Segmenting ${file.name}…`);
  try {
    const specimen = await post("segment", file.name, file);
    loaded.delete("atlas");
    page.atlas = await load("atlas");
    const { image } = await load(`${page.atlas.specimens.findIndex(({ name }) => name === specimen)}/specimen`);
    view.settings = new URLSearchParams();
    change({ specimen, shape: "nuclei", surface: image.shape[2] > 1 ? null : "glass", z: image.shape[2] >> 1 });
  } catch (error) {
    tell(error.message);
  }
}

function watchServed({ served, answers }) {
  $("sql").hidden = !answers;
  $("drop").hidden = !served;
  if (!served) return;
  $("ask").onsubmit = (event) => {
    event.preventDefault();
    lastAsked = {};
    change({ sql: $("query").value || null, colour: "sql" });
  };
  $("query").onkeydown = ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) $("ask").requestSubmit();
  };
  $("file").onchange = ({ target }) => segmentDropped(target.files[0]);
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    if (event.dataTransfer.files.length) event.preventDefault();
    segmentDropped(event.dataTransfer.files[0]);
  };
}
