// The grid of episodes: filtering it, choosing from it, and keeping that choice in the address.

const PAGE_ROWS = Math.max(10, Math.min(200, Math.floor(3000 / report.runs.length)));
const MARKS = { success: "✓ ", failure: "✗ ", fault: "⚠ ", unknown: "" };
const cells = report.rows.flatMap((row) => row.cells).filter(Boolean);
const tasks = [...document.querySelectorAll("[data-task]")].map((row) => row.dataset.task);
const endings = [...document.querySelectorAll("[data-ending]")].map((row) => row.dataset.ending);
const hasVideos = cells.some((cell) => shared(cell.media)?.[1].length);
const body = byId("grid").tBodies[0];
let listed = [];
let chosenRun = 0;

const endedSo = (cell) => cell && shared(cell.ending) === byId("ending").value;

function filterGrid() {
  const task = byId("task").value;
  listed = report.rows.filter((row) => (!task || shared(row.task) === task) && (!byId("ending").value || row.cells.some(endedSo)));
  body.replaceChildren();
  body.closest(".scroll").scrollTop = 0;
  listRows(PAGE_ROWS);
}

function listRows(upTo) {
  for (const row of listed.slice(body.rows.length, upTo)) {
    // One row at a time takes the Tab key, and the arrows move between them.
    const element = Object.assign(add(body, "tr"), { tabIndex: body.rows.length === 1 ? 0 : -1, row });
    const name = add(element, "th", row.name);
    if (tasks.length > 1 && !byId("task").value) name.title = add(name, "small", shared(row.task)).textContent;
    for (const cell of row.cells) {
      const tile = add(element, "td", cell ? MARKS[cell.outcome] + cell.reward : "", cell?.outcome);
      tile.title = describe(cell);
      tile.classList.toggle("other", Boolean(byId("ending").value) && !endedSo(cell));
    }
  }
  const rest = listed.length - body.rows.length;
  Object.assign(byId("more"), { hidden: !rest, textContent: `Show more (${readable(rest)} left)` });
  const order = endings.length ? "Starts with the most failures come first. " : "";
  const episodes = report.runs.length > 1 ? "episodes side by side" : "episode";
  byId("grid-hint").textContent = listed.length
    ? `${order}Click a row to ${hasVideos ? "play" : "see"} its ${episodes}. Each cell gives the episode's total reward.`
    : "No episode of that task ended that way.";
  markChosen();
}

function markChosen() {
  for (const element of body.rows) element.classList.toggle("chosen", element.row === view.row);
}

async function choose(row, run, time, playing) {
  view.row = row;
  chosenRun = run;
  markChosen();
  await show(row, run, time, playing);
}

// From a cell of the tables above: that run's first failure among the episodes that it counts.
async function openEpisodes(task, ending, run) {
  byId("task").value = task;
  byId("ending").value = ending;
  filterGrid();
  const wanted = (cell) => (ending ? endedSo(cell) : cell?.ending !== undefined);
  const own = listed.filter((row) => row.cells[run]);
  await choose(own.find((row) => wanted(row.cells[run])) ?? own[0], run, 0, true);
  byId("episodes").scrollIntoView();
  remember();
}

function remember() {
  const state = {
    task: shared(view.row.task),
    start: view.row.name,
    run: chosenRun,
    camera: view.camera,
    t: view.time && view.time.toFixed(2),
    list: byId("task").value,
    ending: byId("ending").value,
  };
  history.replaceState(null, "", `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value))}`);
}

function recall() {
  const state = new URLSearchParams(location.hash.slice(1));
  byId("task").value = tasks.includes(state.get("list")) ? state.get("list") : "";
  byId("ending").value = endings.includes(state.get("ending")) ? state.get("ending") : "";
  view.camera = state.get("camera");
  filterGrid();
  const row = report.rows.find((each) => each.name === state.get("start") && shared(each.task) === state.get("task"));
  const run = Number(state.get("run"));
  choose(row ?? listed[0] ?? report.rows[0], report.runs[run] ? run : 0, Math.max(Number(state.get("t")) || 0, 0), false);
  if (row) byId("episodes").scrollIntoView();
}

// Where no cell is clicked, the run must still be one that has the ending that is asked for.
function runFor(row) {
  const fits = (cell) => (byId("ending").value ? endedSo(cell) : cell);
  return fits(row.cells[chosenRun]) ? chosenRun : row.cells.findIndex(fits);
}

async function pick(element, run = runFor(element.row)) {
  await choose(element.row, run, 0, true);
  if (byId("players").getBoundingClientRect().top < 0) byId("viewer").scrollIntoView();
  remember();
}

body.onclick = ({ target }) => {
  const element = target.closest("tr");
  if (element) pick(element, target.closest("td") ? target.closest("td").cellIndex - 1 : undefined);
};
body.onkeydown = (event) => {
  const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
  if (event.altKey || event.ctrlKey || event.metaKey || !(next || event.key === "Enter")) return;
  event.preventDefault();
  if (next) next.focus();
  else pick(event.target);
};
body.addEventListener("focusin", ({ target }) => {
  for (const element of body.rows) element.tabIndex = element === target ? 0 : -1;
});
for (const button of document.querySelectorAll("button[data-run]")) {
  const { task = "", ending = "" } = button.closest("tr").dataset;
  button.onclick = () => openEpisodes(task, ending, Number(button.dataset.run));
}
for (const select of [byId("task"), byId("ending")]) {
  select.onchange = async () => {
    filterGrid();
    const row = listed.includes(view.row) ? view.row : listed[0];
    if (row && (row !== view.row || runFor(row) !== chosenRun)) await choose(row, runFor(row), 0, false);
    remember();
  };
}
byId("more").onclick = () => listRows(body.rows.length + 5 * PAGE_ROWS);
for (const kind of ["click", "change"]) byId("viewer").addEventListener(kind, remember);
addEventListener("hashchange", recall);

setOptions(byId("task"), tasks, "all tasks");
setOptions(byId("ending"), endings, "any ending");
byId("ending").hidden = !endings.length;
recall();
