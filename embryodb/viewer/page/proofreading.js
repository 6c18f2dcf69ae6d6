// What `view --edit` adds: the list of what most needs a look, and the keys that correct it.
"use strict";

/** `shown` is the row that was last visited, `commits` this tab's edits, and `picking` an edit that awaits clicks. */
const review = { of: null, rows: [], at: -1, shown: null, commits: [], picking: null, working: false };

const KEYS = {
  j: ["Next", () => visitRow(review.rows.includes(review.shown) ? review.at + 1 : Math.max(review.at, 0))],
  k: ["Previous", () => visitRow(review.at - 1)],
  a: ["Accept", accept],
  l: ["Link", () => startPicking("link", "Click the nucleus to link it to, in another frame.", 2)],
  d: ["Divide", () => startPicking("divide", "Click its two daughters.", 3)],
  c: ["Cut", () => submit({ action: "cut", rows: [needRow()] })],
  n: ["New nucleus", addNucleus],
  x: ["Delete", () => submit({ action: "delete", rows: [needRow()] })],
  r: ["Name", nameCell],
  m: ["Match", matchCell],
  "+": ["On", () => setState(true)],
  "-": ["Off", () => setState(false)],
  u: ["Undo", undo],
};

function showReview({ main: { specimen } }) {
  const wanted = `${specimen.commit} ${specimen.name}`;
  if ($("review").hidden || review.of === wanted) return;
  if (review.specimen !== specimen.name) Object.assign(review, { at: -1, shown: null });
  Object.assign(review, { of: wanted, specimen: specimen.name, rows: [] });
  $("concerns").inert = true;
  $("count").textContent = "Looking for errors…";
  review.loaded = busy(async () => {
    const { rows, more, stale } = await specimen.post("review", "{}");
    if (review.of !== wanted) return;
    const same = ({ nucleus, kind }) => nucleus === review.shown?.nucleus && kind === review.shown.kind;
    const at = rows.findIndex(same);
    Object.assign(review, { rows }, at >= 0 && { at, shown: rows[at] });
    $("count").textContent = rows.length
      ? `${more ? "The worst " : ""}${counted(rows.length, "place")} to check`
      : "Nothing to check";
    Object.assign($("rerun"), { hidden: !stale.length, textContent: `Rerun ${stale.join(", ")}` });
    listConcerns(specimen);
  });
}

function listConcerns(specimen) {
  const line = (row, at) =>
    element(
      "li",
      { ...pressable(() => visitRow(at)), ariaCurrent: row === review.shown },
      element(
        "span",
        {},
        row.text,
        element("small", {}, `${specimen.label(row.cell)} · frame ${specimen.frames[row.index]}`),
      ),
      element("output", { title: "How many errors are expected there" }, hundredths(row.error)),
    );
  $("concerns").replaceChildren(...review.rows.map(line));
  $("concerns").inert = false;
}

/** A row about a match brings its target into the picture. */
async function visitRow(at) {
  if (!review.rows.length) return;
  review.at = clamp(at, 0, review.rows.length - 1);
  const { cell, index, target } = (review.shown = review.rows[review.at]);
  [...$("concerns").children].forEach((line, at) => (line.ariaCurrent = at === review.at));
  $("concerns").children[review.at].scrollIntoView({ block: "nearest" });
  const compared =
    page.atlas.specimens.some(({ name }) => name === target) && page.display.main.specimen.kind === "fixed";
  if (compared) view.set({ other: target, frame: null });
  await visit(cell, index, true);
}

function needRow() {
  const row = chosenRow(page.display);
  if (row < 0) throw new Error("Choose a nucleus of this frame first.");
  return row;
}

function needCell() {
  if (page.display.cell < 0) throw new Error("Choose a cell first.");
  return page.display.main.specimen.cells.start[page.display.cell];
}

async function accept() {
  const { main, cell } = page.display;
  const listed = review.rows.includes(review.shown) && review.shown.cell === cell && review.shown.index === main.index;
  const usual = main.specimen.kind === "fixed" ? "match" : "link";
  const kind = listed ? review.shown.kind : usual;
  const match = kind === "match" && page.choices.find(({ edit, current }) => current && edit.action === "match");
  const done = await submit(match ? match.edit : { action: "accept", rows: [needRow()], kind });
  if (done && listed) await review.loaded.then(KEYS.j[1]);
}

function startPicking(action, message, count) {
  review.picking = { action, count, rows: [needRow()], commit: page.atlas.commit };
  tell(`${message} Escape cancels.`);
}

/** Whether a click on a nucleus went to an edit that awaited it. */
function pickedForEdit(row) {
  if (review.picking?.commit !== page.atlas.commit) return false;
  const { action, rows, count } = review.picking;
  if (rows.push(row) < count) tell("Click the other daughter. Escape cancels.");
  else busy(() => submit({ action, rows }));
  return true;
}

function addNucleus() {
  const { main, planes } = page.display;
  if (!planes) throw new Error("Show the image view, and click where the nucleus is.");
  return submit({ action: "add", frame: main.specimen.frames[main.index], position: page.planes.point });
}

function nameCell() {
  const rows = [needCell()];
  const { main, cell } = page.display;
  const name = prompt("The cell's name", main.specimen.names.get(cell) ?? "");
  return name && submit({ action: "name", rows, name });
}

function matchCell() {
  const rows = [needCell()];
  const { main, reference } = page.display;
  if (!main.matches) throw new Error(`${main.specimen.name} is not matched to another specimen.`);
  const name = prompt(`Its cell in ${reference.name}, or nothing if it has none`);
  if (name === null) return;
  if (name && reference.find(name) < 0) throw new Error(`${reference.name} has no cell ${name}.`);
  return submit({ action: "match", rows, target: reference.name, cell: reference.find(name) });
}

function setState(on) {
  const { genes, colouring } = page.display;
  const rows = [needCell()];
  const gene = COLOURINGS[colouring].genes && genes.length === 1 ? genes[0] : prompt("Which gene?", genes[0] ?? "");
  return gene && submit({ action: "state", rows, gene, on });
}

function submit(edit) {
  return request("edit", edit, ({ commit }) => commit && review.commits.push(commit));
}

function undo() {
  if (!review.commits.length) throw new Error("This tab has no edit to undo. `embryodb undo` goes further back.");
  return request("undo", { commit: review.commits.at(-1) }, () => review.commits.pop());
}

/** One change at a time: a key that is pressed meanwhile would be about a picture that is not yet in sight. */
function request(action, content, done = () => {}) {
  if (review.working) return tell("Wait until the last change is stored.");
  Object.assign(review, { working: true, picking: null });
  return busy(async () => {
    try {
      const reply = await page.display.main.specimen.post(action, JSON.stringify(content));
      done(reply);
      await catchUp(reply.added);
      tell(reply.message);
      return true;
    } catch (error) {
      await catchUp().catch(() => {});
      throw error;
    } finally {
      review.working = false;
    }
  });
}

/** Move to the atlas's latest commit. Cells may have other numbers there, so the chosen nucleus is looked up again. */
async function catchUp(added = null) {
  const { main, cell } = page.display;
  await loadAtlas();
  if (page.atlas.commit === main.specimen.commit) return;
  const locate = (specimen, keys) => specimen.post("locate", JSON.stringify(keys));
  const row = chosenRow(page.display) >= 0 ? chosenRow(page.display) : main.specimen.cells.start[cell];
  const nucleus = added ?? (cell >= 0 ? (await locate(main.specimen, { row })).nucleus : null);
  const number = (name) => page.atlas.specimens.findIndex((entry) => entry.name === name);
  const now = number(main.specimen.name) >= 0 && (await Specimen.open(page.atlas, number(main.specimen.name)));
  const place = now && nucleus !== null && (await locate(now, { nucleus }));
  const also = view.settings.getAll("also").filter((key) => !key.startsWith("#"));
  const other = number(view.text("other")) < 0 ? null : view.text("other");
  view.set({ cell: place ? now.key(place.cell) : null, also, other }, false);
  await update();
}

function watchProofreading() {
  const press = (key) => busy(KEYS[key][1]);
  const button = ([key, [name]]) => element("button", { onclick: () => press(key) }, element("kbd", {}, key), name);
  $("keys").replaceChildren(...Object.entries(KEYS).map(button));
  $("rerun").onclick = () => {
    tell(`${$("rerun").textContent}: running…`);
    request("rerun", {});
  };
  document.onchange = ({ target }) => target.matches("select") && target.blur(); // which would take the keys
  onfocus = () => review.working || busy(() => catchUp());
  document.addEventListener("keydown", (event) => {
    const command = event.ctrlKey || event.metaKey;
    if (
      isTyping(event) ||
      event.altKey ||
      (command && event.key !== "z") ||
      (event.repeat && !"jk".includes(event.key))
    )
      return;
    const key = command ? "u" : ({ Delete: "x", "=": "+" }[event.key] ?? event.key.toLowerCase());
    const choice = page.choices[key - 1];
    if (key === "escape") review.picking = null;
    if ($("review").hidden || !(choice || key in KEYS)) return;
    event.preventDefault();
    if (page.updating && !"jk".includes(key)) return tell("Wait until the picture has loaded.");
    if (choice) submit(choice.edit);
    else press(key);
  });
}
