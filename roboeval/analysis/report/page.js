const byId = (id) => document.getElementById(id);

// Text goes in through textContent only, so a label can never become markup.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function drawCharts() {
  const axis = { gridcolor: "#edf0f4", zerolinecolor: "#d5dae2", automargin: true };
  document.querySelectorAll(".chart").forEach((element, at) => {
    const { traces, layout } = report.charts[at];
    Plotly.newPlot(element, traces, {
      margin: { l: 48, r: 12, t: 30, b: 40 },
      font: { family: "system-ui, sans-serif", size: 12, color: "#465162" },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", itemsizing: "constant" },
      ...layout,
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ...layout.yaxis },
    }, { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] });
  });
}

function drawGrid() {
  const head = add(add(byId("grid"), "thead"), "tr");
  add(head, "th");
  for (const run of report.runs) add(head, "th", run.label).style.color = run.colour;
  const body = add(byId("grid"), "tbody");
  for (const row of report.rows) {
    row.element = Object.assign(add(body, "tr"), { tabIndex: 0 });
    add(row.element, "th", row.name);
    for (const cell of row.cells) {
      const mark = cell && { success: "✓ ", failure: "✗ ", fault: `${cell.status} `, unknown: "" }[cell.outcome];
      add(row.element, "td", cell ? mark + cell.reward : "", cell?.outcome);
    }
    row.element.onclick = () => choose(row, true);
    row.element.onkeydown = (event) => event.key === "Enter" && choose(row, true);
  }
}

let videos = [];
let chosen = null;

function describe(cell) {
  if (!cell) return "not run";
  if (cell.outcome === "fault") return `${cell.status}: ${cell.error}`;
  if (cell.successStep !== null) return `success at step ${cell.successStep}`;
  return cell.outcome === "unknown" ? `reward ${cell.reward}` : cell.outcome;
}

function choose(row, start) {
  chosen?.element.classList.remove("chosen");
  (chosen = row).element.classList.add("chosen");
  byId("playing").textContent = row.name;
  byId("players").replaceChildren();
  byId("players").style.display = cameras.size || row.cells.length < 5 ? "" : "none";
  videos = [];
  row.cells.forEach((cell, at) => {
    const figure = add(byId("players"), "figure");
    const src = cell?.videos[byId("camera").value];
    if (src) {
      const video = Object.assign(add(figure, "video"), { src, muted: true, playsInline: true, preload: "auto" });
      video.onerror = () => {
        videos = videos.filter((other) => other !== video);
        video.replaceWith(add(figure, "div", "The video isn't where it was. Move the report with its runs.", "none"));
      };
      videos.push(video);
    } else {
      add(figure, "div", "No video", "none");
    }
    const caption = add(figure, "figcaption");
    add(caption, "b", report.runs[at].label).style.color = report.runs[at].colour;
    add(caption, "span", ` · ${describe(cell)}`);
  });
  if (start) play();
}

// The longest video keeps the time. The others follow it, and rest on their last frame.
const leader = () => videos.reduce((a, b) => ((b.duration || 0) > (a.duration || 0) ? b : a), videos[0]);

function play() {
  if (leader()?.ended) seek(0);
  for (const video of videos) if (!video.ended) video.play().catch(() => {});
}

function seek(time) {
  for (const video of videos) video.currentTime = Math.min(time, video.duration || 0);
}

function keepInStep() {
  const lead = leader();
  for (const video of lead?.duration ? videos : []) {
    if (video === lead || !(lead.currentTime < video.duration) || video.seeking) continue;
    const lag = lead.currentTime - video.currentTime;
    if (Math.abs(lag) > 0.3) video.currentTime = lead.currentTime;
    else video.playbackRate = 1 + 2 * lag;
    if (video.paused && !lead.paused) video.play().catch(() => {});
  }
  byId("play").textContent = lead && !lead.paused ? "Pause" : "Play";
  byId("play").disabled = byId("time").disabled = !lead;
  byId("time").value = lead?.duration ? lead.currentTime / lead.duration : 0;
  byId("clock").textContent = lead ? `${lead.currentTime.toFixed(1)} s` : "";
}

drawCharts();
drawGrid();
const cameras = new Set(report.rows.flatMap((row) => row.cells.flatMap((cell) => Object.keys(cell?.videos ?? {}))));
for (const camera of cameras) add(byId("camera"), "option", camera).value = camera;
byId("camera").hidden = cameras.size < 2;
byId("camera").onchange = () => choose(chosen, true);
byId("play").onclick = () => (leader().paused ? play() : videos.forEach((video) => video.pause()));
byId("time").oninput = () => seek(byId("time").value * leader().duration);
choose(report.rows[0], false);
setInterval(keepInStep, 50);
