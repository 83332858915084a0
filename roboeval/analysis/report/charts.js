// Draws the charts, one at a time so that the page answers meanwhile.

let drawing = 0;

async function drawCharts() {
  const turn = ++drawing;
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  // Fixed ranges, or a swipe would zoom the chart and not scroll the page.
  const axis = {
    gridcolor: colour("--line"),
    zerolinecolor: colour("--edge"),
    automargin: true,
    fixedrange: true,
    exponentformat: "none",
    separatethousands: true,
  };
  for (const [at, element] of document.querySelectorAll(".chart").entries()) {
    await new Promise((resolve) => setTimeout(resolve));
    if (turn !== drawing) return;
    const { traces, layout } = structuredClone(report.panels[at]);
    const small = element.closest(".multiples");
    await Plotly.react(element, traces, {
      margin: { l: 48, r: 16, t: small ? 6 : 30, b: 40 },
      paper_bgcolor: colour("--card"),
      plot_bgcolor: colour("--card"),
      font: { family: getComputedStyle(document.body).fontFamily, size: small ? 11 : 12, color: colour("--soft") },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
      dragmode: false,
      ...layout,
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ticklabelstandoff: 4, ...layout.yaxis },
    }, { responsive: true, displaylogo: false, modeBarButtons: [["toImage"]] });
  }
}

drawCharts();
matchMedia("(prefers-color-scheme: dark)").onchange = drawCharts;
